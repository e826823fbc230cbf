"""The result of a race or a sweep, as tables, a picture and a verdict for a pull request."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import GGML, LADDER, OURS, PREFILL, Race, RunRecord
from bankml.bench.statistics import paired_ratio
from bankml.conformance.result import Conformance
from bankml.errors import BankmlError
from bankml.files import atomic_write
from bankml.lab.displays import named_with_code
from bankml.lab.pictures import race_plot
from bankml.report import document, rates, tables, verdict
from bankml.report.canvas import Plot
from bankml.report.document import Block, Document, Heading, Notice, Paragraph, Picture
from bankml.report.frames import figures, table_of, to_csv
from bankml.report.provenance import provenance
from bankml.report.wording import Row, against, counted, ratio_cell, size, subject
from bankml_kernels.kernel import Kernel

_FAILURE_LENGTH = 400
_COLUMNS = {
    "contender": ("Kernel", "text"),
    "ms": ("Median ms", "figures"),
    "p95_ms": ("p95 ms", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "in_cache_gb_per_s": ("In cache, GB/s", "figures"),
    "ggml": ("Against ggml (95%)", "aligned"),
    "shipped": ("Against the best shipped (95%)", "aligned"),
    "exact": ("ggml's bits", "aligned"),
}


@dataclass(frozen=True)
class Entrant:
    label: str
    check: Conformance
    parameters: dict[str, Any] = field(default_factory=dict)  # in a sweep

    @property
    def kernel(self) -> Kernel:
        """The version of the code that was checked and timed."""
        return self.check.kernel


@dataclass(frozen=True, repr=False)
class Standings:
    """`record` holds the raw samples. It is None if no kernel passed its check."""

    entrants: tuple[Entrant, ...]
    record: RunRecord | None

    @property
    def passed(self) -> bool:
        """Whether every kernel that was entered passed its check."""
        return all(entrant.check.passed for entrant in self.entrants)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each section and contender. `speedup` is over ggml, and `lead` is over `rival`."""
        return self._rows.copy()

    @cached_property
    def _rows(self) -> pd.DataFrame:
        if self.record is None:
            return pd.DataFrame()
        rows = pd.concat([tables.ladder(self.record), tables.ab(self.record)], ignore_index=True)
        rows["section"] = rows["section"].replace(LADDER, "decode")
        leads = [lead for race in self.record.section(LADDER, PREFILL) for lead in self._leads(race)]
        rows = rows.merge(pd.DataFrame(leads), how="left", on=["tokens", "contender"])
        parameters = {entrant.label: entrant.parameters for entrant in self.entrants}
        swept = pd.DataFrame([parameters.get(label, {}) for label in rows["contender"]])
        clashes = {name: f"{name}_parameter" for name in swept if name in rows}
        return swept.rename(columns=clashes).join(rows)

    @property
    def best(self) -> Kernel:
        """Of those entered, the one with the shortest median for a lone token."""
        if self.record is None:
            raise BankmlError("no kernel passed its check, so none is best")
        return self._by_label[self._own_rows("decode")[0]["contender"]].kernel

    @property
    def verdict(self) -> str:
        blocks = [*self._opening(), *self._cautions()]
        texts = (f"{b.title} {b.text}" if isinstance(b, Notice) else b.text for b in blocks)
        return "\n".join(map(document.printable, texts))

    @property
    def markdown(self) -> str:
        """For a pull request: the verdict, the tables, and what they were measured on."""
        return document.to_markdown(self._document(with_provenance=True))

    def plot(self) -> Plot:
        if self.record is None:
            raise BankmlError("no kernel passed its check, so nothing was timed")
        return race_plot(self.record, self._by_label)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes race.md, race.html and every timed pass as samples.csv; returns the Markdown's path."""
        folder, report = Path(folder).expanduser(), self._document(with_provenance=True)
        for name, content in {
            "race.md": document.to_markdown(report).encode(),
            "race.html": document.to_html(report).encode(),
            "samples.csv": to_csv(tables.samples(self.record) if self.record else pd.DataFrame()),
        }.items():
            with atomic_write(folder / name) as file:
                file.write(content)
        return folder / "race.md"

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return document.to_html_fragment(self._document(with_provenance=False))

    @property
    def _by_label(self) -> dict[str, Entrant]:
        return {entrant.label: entrant for entrant in self.entrants}

    @property
    def _is_sweep(self) -> bool:
        return bool(self.entrants[0].parameters)

    def _leads(self, race: Race) -> Iterator[dict[str, Any]]:
        assert self.record
        seconds = {e.label: rates.pass_seconds(self.record, race, e) for e in race.with_role(OURS)}
        shipped = [label for label in seconds if label not in self._by_label]
        rival = min(shipped, key=lambda label: np.median(seconds[label]), default=None)
        for entry in race.with_role(OURS):
            label = entry.label
            rated = label != rival and not rates.on_software(self.record, entry)
            lead = paired_ratio(seconds[rival], seconds[label]) if rival and rated else None
            yield {"tokens": race.tokens, "contender": label, "rival": rival} | tables.ratio_columns(
                "lead", lead
            )

    def _own_rows(self, section: str) -> list[Row]:
        """The fastest first."""
        rows = self._rows
        own = rows[(rows["section"] == section) & rows["contender"].isin(list(self._by_label))]
        return own.sort_values("ms").to_dict("records")

    def _document(self, with_provenance: bool) -> Document:
        first = self.entrants[0]
        what = counted(len(self.entrants), "variant") if self._is_sweep else ", ".join(self._by_label)
        blocks: list[Block] = [*self._opening(), *self._cautions()]
        if self.record:
            blocks.append(
                Picture(self.plot().png(), "A wide gap to the in-cache mark means a wait for memory.")
            )
            blocks += self._tables(self.record)
            blocks += provenance(self.record) if with_provenance else ()
        return Document(f"{first.kernel.format}: {what}", blocks)

    def _opening(self) -> Iterator[Notice | Paragraph]:
        yield from verdict.invalidity(self.record) if self.record else ()
        for entrant in self.entrants:
            if not entrant.check.passed:
                first, *others = entrant.check.failures
                problem = " ".join(first.split())[:_FAILURE_LENGTH]
                more = f" It has {counted(len(others), 'more failure')}." * bool(others)
                yield Notice(
                    f"{entrant.label} fails its check, and gets no speed.", f"{problem}.{more}", True
                )
        if self.record:
            decode, prefill = self._own_rows("decode"), {r["contender"]: r for r in self._own_rows(PREFILL)}
            for row in decode[: 1 if self._is_sweep else None]:
                yield Paragraph(" ".join(self._sentences(row, prefill.get(row["contender"]))), lead=True)
            if self._is_sweep and len(decode) > 1:
                yield Paragraph(self._ties(self.record, [row["contender"] for row in decode]))

    def _sentences(self, row: Row, prompt: Row | None) -> Iterator[str]:
        assert self.record
        check = self._by_label[row["contender"]].check
        bits: str = "" if pd.isna(row["exact_rows"]) else f", and has ggml's bits on {_exact(row)} rows"
        name = named_with_code(check.kernel).replace(check.kernel.name, row["contender"], 1)
        yield f"{name} passes {counted(check.cases, 'case')}{bits}."
        if pd.isna(row["share_of_floor"]):
            yield "It ran on a software renderer, so no speed is claimed."
            return
        rate = figures(row["gb_per_s"])
        yield f"On {counted(row['threads'], 'thread')} it reads {rate} GB/s{_rivals(row)}."
        if not self.record.section(LADDER)[0].in_cache:
            bound = "" if pd.isna(row["bound"]) else f", and it is {row['bound']}"
            yield f"That is {row['share_of_floor']:.0%} of the memory floor{bound}."
        if prompt:
            yield f"A prompt of {prompt['tokens']} tokens takes {figures(prompt['ms'])} ms{_rivals(prompt)}."
        else:
            yield "It has no matmul, so prompts were not timed."

    @staticmethod
    def _ties(record: RunRecord, fastest_first: list[str]) -> str:
        race = record.section(LADDER)[0]
        passes = {entry.label: entry.pass_ns for entry in race.entries}
        best, *others = fastest_first
        level = [label for label in others if not paired_ratio(passes[label], passes[best]).low > 1]
        return (
            f"It is the fastest of {len(fastest_first)}, and "
            + (f"cannot be told from {'; '.join(level)}. " if level else "clear of the others. ")
            + "The best of many is partly the luckiest: race it again before quoting its speed."
        )

    def _cautions(self) -> Iterator[Notice]:
        return verdict.cautions(self.record) if self.record else iter(())

    def _tables(self, record: RunRecord) -> Iterator[Block]:
        rows = self._rows
        for section, own in rows.groupby("section", sort=False):
            first = own.iloc[0]
            yield Heading(str(section).capitalize())
            yield Paragraph(
                f"{counted(first['tokens'], 'token')} through {counted(first['matmuls'], 'matmul')} "
                f"({size(first['bytes'])}) of {subject(record)}, in "
                f"{counted(first['rounds'], 'paired round')}, with the preparation of activations included."
                + (
                    f" The best shipped kernel is {rival[0]}."
                    if len(rival := own["rival"].dropna().values)
                    else ""
                )
            )
            shown = own.sort_values("ms").drop(columns=["gb_per_s"] * (section == PREFILL))
            texts = [
                {"ggml": ratio_cell(row), "shipped": ratio_cell(row, "lead"), "exact": _exact(row)}
                for row in shown.to_dict("records")
            ]
            yield table_of(shown.assign(**pd.DataFrame(texts, shown.index)), _COLUMNS)


def _exact(row: Row) -> str | None:
    return None if pd.isna(row["exact_rows"]) else f"{row['exact_rows']:,} of {row['compared_rows']:,}"


def _rivals(row: Row) -> str:
    comparisons: list[str] = [against(row, GGML)] if pd.notna(row["speedup"]) else []
    comparisons += [against(row, f"bankml's {row['rival']}", "lead")] if pd.notna(row["lead"]) else []
    return f": {', and '.join(comparisons)}" if comparisons else ""
