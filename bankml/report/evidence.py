"""`bankml.evidence` and the Evidence that it returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.statistics import median_interval
from bankml.quantising import evidence as measuring
from bankml.quantising.speeds import DEPTH
from bankml.report.document import Block, Bullets, Document, Facts, Heading, Notice, Paragraph, printable
from bankml.report.frames import estimates_table, interval_columns
from bankml.report.markdown import to_markdown
from bankml.report.quality import Quality
from bankml.report.setting import machine_facts
from bankml.report.shown import Shown, returning
from bankml.report.wording import synthetic_label

_SPEEDS = "prefill", "prefill_llama_cpp", "decode", "decode_llama_cpp"


@dataclass(frozen=True, repr=False)
class Evidence(Shown):
    """What llama.cpp's CONTRIBUTING.md asks of a new type. Intervals are 95%."""

    _record: measuring.Compared

    @property
    def quality(self) -> Quality:
        return Quality(self._record.scores)

    @property
    def table(self) -> pd.DataFrame:
        """`quality.table`, with tokens/s in prefill and decode, on bankml's kernels and on llama.cpp."""
        record, table = self._record, self.quality.table.drop(columns=["path", "tokens_per_s"])
        rows = []
        for side in table["side"]:
            row: dict[str, Any] = {}
            for name in _SPEEDS:
                timings = record.prefill if name.startswith("prefill") else record.decode
                seconds = timings.seconds.get(measuring.on_llama_cpp(side) if name.endswith("cpp") else side)
                own = None if seconds is None else median_interval(seconds)
                rates = (1 / own.median, 1 / own.high, 1 / own.low) if own else (np.nan,) * 3
                row |= interval_columns(name, rates)
            rows.append(row)
        return table.join(pd.DataFrame(rows))

    def markdown(self) -> str:
        """To paste into a pull request."""
        return to_markdown(self._document())

    def __repr__(self) -> str:
        return f"<{printable(self._document().title)}>"

    def _subject(self) -> str:
        side = next(iter(self._record.scores.sides.values()))
        return f"{self._record.subject} on {side.model}{synthetic_label(side.model, side.synthetic)}"

    def _document(self) -> Document:
        return Document(f"Evidence for {self._subject()}", list(self._blocks()))

    def _blocks(self) -> Iterator[Block]:
        record, scores = self._record, self._record.scores
        reference, *others = self.table.to_dict("records")
        rows = [reference | {"side": reference["format"]}, *sorted(others, key=lambda row: row["file_bytes"])]
        types = {"side": ("type", "text")}
        yield Paragraph(
            f"Every matrix has the type, {'with' if record.with_imatrix else 'without'} an importance "
            f"matrix. Quality is against {reference['format']} on {len(scores.tokens):,} tokens, in "
            f"windows of {scores.window}, on bankml's kernels. Brackets hold 95% intervals."
        )
        if reference["synthetic"]:
            yield Notice("Synthetic weights.", "Perplexity means nothing here.")
        for name, share in record.stand_ins.items():
            if share:
                yield Notice(
                    f"{name} does not fit {share:.0%} of the weights.", "They have a wider stand-in."
                )
        yield Heading("Perplexity and KL divergence")
        measures = {
            "bits_per_weight": ("bits a weight", "{:.2f}"),
            "perplexity": ("perplexity", "{:,.2f}"),
            "perplexity_ratio": (f"over {reference['format']}'s", "{:.3f}"),
            "kl": ("mean KL", "{:.3g}"),
            "kl_99": ("99% KL", "{:.3g}"),
            "delta_p_rms": ("RMS Δp", "{:.2%}"),
            "same_top": ("same top token", "{:.1%}"),
        }
        yield estimates_table(rows, types | measures)
        yield Heading("Tokens a second on the CPU")
        if record.invalid_reasons:
            yield Notice("The timings are invalid:", f"{'; '.join(record.invalid_reasons)}.", severe=True)
        work = f"prompt of {record.prompt}", f"decode at depth {DEPTH}"
        speeds = [(f"{what}, {who}", "figures") for what in work for who in ("bankml", "llama.cpp")]
        yield estimates_table(rows, types | dict(zip(_SPEEDS, speeds, strict=True)))
        yield Paragraph("Compare speeds within a column. llama.cpp has none for a type that it lacks.")
        yield Facts(machine_facts(record.machine, record.software, [reference["threads"]]))
        yield Bullets([f"{row['side']}: {row['kernels']}" for row in rows])


evidence = returning(Evidence, measuring.evidence)
