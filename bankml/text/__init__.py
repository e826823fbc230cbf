"""Text in and out of a model: tokenizer, chat template, sampler and streaming decoder."""

from bankml.lazy import exports

# Imported on first use, as the sampler compiles its loops then.
_HOMES = {
    "ChatTemplate": "bankml.text.chat",
    "LogProbabilities": "bankml.text.sampling",
    "Sampler": "bankml.text.sampling",
    "Sampling": "bankml.text.sampling_settings",
    "TextStream": "bankml.text.stream",
    "Tokenizer": "bankml.text.tokenizer",
    "log_probabilities": "bankml.text.sampling",
}

__all__, __getattr__, __dir__ = exports(__name__, _HOMES)
