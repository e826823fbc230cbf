"""`bankml.diverge` and the Divergence that it returns."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import pandas as pd

from bankml.bench.machine import available_memory_bytes
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gate.checks import why_inexact
from bankml.gate.differences import LLAMA_CPP, Difference, differences
from bankml.gate.heat_map import heat_map, largest_errors
from bankml.model.states import BATCH_TOKENS
from bankml.report.canvas import Plot
from bankml.report.document import Document, Paragraph, Picture, printable, to_html_fragment
from bankml.text.checks import checked_ids

Tokens = str | Iterable[int]


@dataclass(frozen=True, repr=False)
class Divergence:
    """Every tensor that two sides computed from the same tokens, compared by its bits."""

    subject: str
    differences: tuple[Difference, ...]

    @property
    def first(self) -> Difference | None:
        """The earliest tensor that differs. All before it, and so its inputs, had the same bits."""
        return next((difference for difference in self.differences if difference.differing), None)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each tensor of each batch, in the order computed."""
        frame = pd.DataFrame(map(asdict, self.differences))
        return frame.astype(dict.fromkeys(["layer", "position", "column"], "Int64"))

    @property
    def ulps(self) -> pd.DataFrame:
        """The heat map's figures: the largest error at each step of each layer."""
        return largest_errors(self.differences)

    @property
    def verdict(self) -> str:
        count, first = len(self.differences), self.first
        if first is None:
            return f"All {count:,} tensors have the same bits."
        later = sum(bool(difference.differing) for difference in self.differences) - 1
        return (
            f"The first tensor to differ is {first.tensor} ({first.op}, kernel {printable(first.kernel)}): "
            f"{first.differing:,} of {first.values:,} values, by up to {first.ulps:,.0f} in the last place. "
            f"At position {first.position:,}, column {first.column:,}, it has {first.a:.9g} against "
            f"{first.b:.9g}. Of the {count - 1 - self.differences.index(first):,} tensors after it, "
            f"{later:,} differ."
        )

    def plot(self) -> Plot:
        return heat_map(self.differences, self.first, self.subject)

    def __repr__(self) -> str:
        first = self.first
        return f"<Divergence: {f'first at {first.tensor}' if first else 'the same bits'}>"

    def _repr_html_(self) -> str:
        picture = Picture(self.plot().svg(), "A token goes down each column in turn, from left to right.")
        title = "They diverge" if self.first else "The same bits"
        return to_html_fragment(Document(title, [Paragraph(self.verdict, lead=True), picture]))


def diverge(a: Engine, b: Engine | str, ids: Tokens, *more: Tokens) -> Divergence:
    """Feeds `ids`, then each of `more`, to both sides, and compares every tensor that they compute.

    `b` is an engine with the same geometry, or "llama.cpp" for that program on `a`'s file and threads.
    Tokens are ids or text. Kernels differ for a lone token and for a batch, so it is worth feeding both.
    """
    against_llama = isinstance(b, str) and b.lower() == LLAMA_CPP
    if not isinstance(a, Engine) or not (against_llama or isinstance(b, Engine)):
        raise BankmlError(f"diverge compares an engine with another or with {LLAMA_CPP!r}, not {a!r}, {b!r}")
    if against_llama and (reason := why_inexact(a.model.decoder)):
        raise BankmlError(
            f"{a.name!r} cannot have llama.cpp's bits, as {reason}. Compare it with another engine, "
            "or compare logits with bankml.run_gate"
        )
    other = b if isinstance(b, Engine) else None
    if other and _shapes(a) != _shapes(other):
        raise BankmlError(f"{a.name!r} and {other.name!r} have different tensors, so they cannot be compared")
    feeds = [_ids(a, tokens, opening=number == 0) for number, tokens in enumerate((ids, *more))]
    _check_room(a, other or a, feeds)
    against = LLAMA_CPP if other is None else "another engine" if other.file is a.file else other.name
    subject = f"{a.name} against {against}, {sum(map(len, feeds)):,} tokens"
    return Divergence(subject, tuple(differences(a, other, feeds)))


def _shapes(engine: Engine) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in engine.file.tensors.items()}


def _ids(engine: Engine, tokens: Tokens, opening: bool) -> list[int]:
    if not isinstance(tokens, str):
        return checked_ids(tokens, engine.model.decoder.vocabulary_size)
    ids = engine.tokenizer.encode(tokens)
    return engine.tokenizer.with_bos(ids) if opening else ids


def _check_room(a: Engine, b: Engine, feeds: list[list[int]]) -> None:
    tokens, context = sum(map(len, feeds)), min(a.context, b.context)
    if not all(feeds):
        raise BankmlError("there are no tokens to feed")
    if tokens > context:
        raise BankmlError(f"{tokens:,} tokens exceed the context of {context:,}")
    # Both sides hold one batch's tensors: about five float32 values in all for each row of a matrix.
    tensors = (tensor for tensor in a.file.tensors.values() if tensor.name.startswith("blk."))
    rows = sum(tensor.rows * a.model.decoder.share_read(tensor) for tensor in tensors)
    longest = min(BATCH_TOKENS, max(map(len, feeds)))
    if (needed := 20 * rows * longest) > available_memory_bytes():
        raise BankmlError(
            f"the tensors of {longest} tokens need about {needed / 2**30:.1f} GiB, which is not free; "
            "give the tokens as several shorter feeds"
        )
