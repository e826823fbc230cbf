"""The text that is scored, cut into windows as llama-perplexity cuts it."""

import os
from pathlib import Path

import numpy as np

from bankml.errors import BankmlError
from bankml.files import trying_to
from bankml.text.checks import MAX_TEXT_CHARACTERS, checked_text
from bankml.text.tokenizer import Tokenizer

SAMPLE = Path(__file__).with_name("sample.txt")
CALIBRATION = SAMPLE.with_name("calibration.txt")
_HELD_OUT_SHARE = 0.25
Text = str | os.PathLike[str] | None


def text_of(text: Text) -> str:
    """A string is the text itself, a path is a UTF-8 file, and None is the sample."""
    if text is None or isinstance(text, os.PathLike):
        path = Path(text or SAMPLE).expanduser()
        try:
            with trying_to(f"read {path}"), path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_TEXT_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            raise BankmlError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
        if len(text) > MAX_TEXT_CHARACTERS:
            raise BankmlError(f"{path} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
        if "\0" in text:
            raise BankmlError(f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    return checked_text(text)


def split_text(text: str) -> tuple[str, str]:
    """The part to calibrate on, and the part to hold out, from the start of a line if one is near."""
    cut = round(len(text) * (1 - _HELD_OUT_SHARE))
    line = text.find("\n", cut, cut + len(text) // 50) + 1
    return text[: line or cut], text[line or cut :]


def calibration_text(text: Text) -> str:
    """The default leaves out what `held_out_text` gives, so that no default is checked on what it saw."""
    return split_text(text_of(CALIBRATION))[0] if text is None else text_of(text)


def held_out_text(text: Text) -> str:
    return split_text(text_of(CALIBRATION))[1] if text is None else text_of(text)


def windows_of(
    text: str, tokenizer: Tokenizer, window: int, most: int | None, which: str = "text"
) -> np.ndarray:
    """Ids (windows, window). If there are more than `most`, those kept are spread over the whole text."""
    ids = tokenizer.with_bos(tokenizer.encode(text))
    count = len(ids) // window
    if not count:
        raise BankmlError(
            f"the {which} has {len(ids):,} tokens, fewer than one window of {window:,}; give more text or, "
            "where it can be set, a smaller window. From Python, give a file as a pathlib.Path"
        )
    windows = np.array(ids[: count * window]).reshape(count, window)
    if tokenizer.add_bos:
        windows[:, 0] = tokenizer.bos
    kept = min(count, most or count)
    return windows[np.arange(kept) * count // kept]
