"""Loading a model, swapping its kernels, and generating with it."""

from bankml.engine.engine import Engine, load
from bankml.engine.generation import Reply, Stream
from bankml.engine.receipt import Usage
from bankml.engine.session import Session

__all__ = ["Engine", "Reply", "Session", "Stream", "Usage", "load"]
