"""The only code that touches ggml and llama.cpp. Importing it loads neither."""

from bankml.lazy import modules
from bankml.reference.library import available, build_info

__all__ = ["available", "build_info"]
__getattr__ = modules(__name__)
