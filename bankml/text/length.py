"""Refuses a prompt that is far too long, at a cost that depends on the context and not on the prompt."""

from collections.abc import Iterable

from bankml.errors import BankmlError
from bankml.text.tokenizer import Tokenizer

_SLICE_CHARACTERS = 16_384


class PromptTooLongError(BankmlError):
    def __init__(self, context: int) -> None:
        super().__init__(f"the prompt has more tokens than fit in a context of {context:,}; nothing is cut")


def refuse_far_too_long(tokenizer: Tokenizer, texts: Iterable[str], context: int) -> None:
    """Counts tokens a slice at a time. A cut adds a few, so only twice the context is certain not to fit."""
    tokens, unsliced = 0, _SLICE_CHARACTERS
    for text in texts:
        if (unsliced := unsliced - len(text)) >= 0:  # so short that its exact count is as cheap
            continue
        for at in range(0, len(text), _SLICE_CHARACTERS):
            tokens += len(tokenizer.encode(text[at : at + _SLICE_CHARACTERS], special=True))
            if tokens > 2 * context:
                raise PromptTooLongError(context)
