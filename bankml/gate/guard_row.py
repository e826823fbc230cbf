"""The guard's verdicts, against each file's known defect and against llama.cpp's loader."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bankml.errors import BankmlError
from bankml.gate.checks import Check, Outcome, Setup, tally, title
from bankml.gate.defects import MALFORMED, ROTATED, SOUND
from bankml.gate.records import Tally
from bankml.gguf import inspect
from bankml.reference.llama import LlamaCpp, reads_header

Files = dict[str, tuple[bytes, str]]


def _loads(path: Path) -> bool:
    try:
        LlamaCpp(path).close()
    except BankmlError:
        return False
    return True


def _judged(files: Files, verdict: str, loader: Callable[[Path], bool], loads: bool) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        for name, (content, reason) in files.items():
            path.write_bytes(content)
            found = inspect(path)
            explained = re.search(reason, "".join(found.reasons[:1])) is not None
            yield name, found.verdict == verdict and explained and loader(path) == loads


def _guard(setup: Setup) -> Iterator[Tally]:
    whole = {title(file): (file.path.read_bytes(), "^$") for file in setup.small_models}
    cut = {
        f"{name}, cut to {size} bytes": (content[:size], rf"\b{size}\b")
        for name, (content, _) in whole.items()
        for size in (20, 1000, len(content) // 2, len(content) - 100)
    }
    sound = {name: (content, "^$") for name, content in SOUND.items()}
    yield tally("malformed: both refuse", _judged(MALFORMED, "refuse", reads_header, False))
    yield tally("rotated: only bankml refuses", _judged(ROTATED, "refuse", reads_header, True))
    yield tally("cut: bankml needs more, and llama.cpp refuses", _judged(cut, "need_more", _loads, False))
    yield tally("sound headers: both accept", _judged(sound, "play", reads_header, True))
    yield tally("whole models: both accept", _judged(whole, "play", _loads, True))


CHECKS = (Check("guard", "files get the verdict that their known defect and llama.cpp imply", 28, _guard),)
