"""The tables and sentences of a race of matmul kernels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, LADDER, OURS, PREFILL, RunRecord
from bankml.lab.pictures import race_plot
from bankml.lab.standings import RIVAL_COLUMNS, Standings, best_shipped, rivals, with_rival_cells
from bankml.report import ladder, matmuls, rates, tables, verdict
from bankml.report.canvas import Plot
from bankml.report.document import Block, Heading, Notice, Paragraph, Picture
from bankml.report.frames import figures, table_of
from bankml.report.provenance import provenance
from bankml.report.wording import Row, counted, size, subject

_COLUMNS = {
    "contender": ("Kernel", "text"),
    "ms": ("Median ms", "figures"),
    "p95_ms": ("p95 ms", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    "in_cache_gb_per_s": ("In cache, GB/s", "figures"),
    **RIVAL_COLUMNS,
}


class MatmulStandings(Standings):
    record: RunRecord

    def _measured(self) -> pd.DataFrame:
        rows = pd.concat([ladder.table(self.record), matmuls.table(self.record)], ignore_index=True)
        return rows.assign(section=rows["section"].replace(LADDER, DECODE))

    def _seconds(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        for race in self.record.section(LADDER, PREFILL):
            rated = [entry for entry in race.with_role(OURS) if not rates.on_software(self.record, entry)]
            yield race.tokens, {entry.label: rates.pass_seconds(self.record, race, entry) for entry in rated}

    def _sentences(self, row: Row, prompt: Row | None) -> Iterator[str]:
        yield self._passes(row, "rows")
        if pd.isna(row["share_of_floor"]):
            yield "It ran on a software renderer, so no speed is claimed."
            return
        yield f"On {counted(row['threads'], 'thread')} it reads {figures(row['gb_per_s'])} GB/s{rivals(row)}."
        if not self.record.section(LADDER)[0].in_cache:
            bound = "" if pd.isna(row["bound"]) else f", and it is {row['bound']}"
            yield f"That is {row['share_of_floor']:.0%} of the memory floor{bound}."
        if prompt:
            yield f"A prompt of {prompt['tokens']} tokens takes {figures(prompt['ms'])} ms{rivals(prompt)}."
        else:
            yield "It has no matmul, so prompts were not timed."

    def _cautions(self) -> Iterator[Notice]:
        return verdict.cautions(self.record)

    def _plot(self) -> Plot:
        return race_plot(self.record, self._by_label)

    def _details(self, with_provenance: bool) -> Iterator[Block]:
        yield Picture(self._plot().png(), "A wide gap to the in-cache mark means a wait for memory.")
        for section, own in self._rows.groupby("section", sort=False):
            first = own.iloc[0]
            yield Heading(str(section).capitalize())
            yield Paragraph(
                f"{counted(first['tokens'], 'token')} through {counted(first['matmuls'], 'matmul')} "
                f"({size(first['bytes'])}) of {subject(self.record)}, in "
                f"{counted(first['rounds'], 'paired round')}, with the preparation of activations included."
                + best_shipped(own)
            )
            yield table_of(with_rival_cells(own).drop(columns=["gb_per_s"] * (section == PREFILL)), _COLUMNS)
        yield from provenance(self.record) if with_provenance else ()

    def _samples(self) -> pd.DataFrame:
        return tables.samples(self.record)
