"""Text in and out of a model: tokenizer, chat template, sampler and streaming decoder."""

from bankml.text.chat import ChatTemplate
from bankml.text.sampling import LogProbabilities, Sampler, log_probabilities
from bankml.text.sampling_settings import Sampling
from bankml.text.stream import TextStream
from bankml.text.tokenizer import Tokenizer

__all__ = [
    "ChatTemplate",
    "LogProbabilities",
    "Sampler",
    "Sampling",
    "TextStream",
    "Tokenizer",
    "log_probabilities",
]
