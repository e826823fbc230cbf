"""The tables, sentences and picture of a race of one op's kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.op_races import OpRace, OpRecord, call_seconds
from bankml.bench.records import DECODE, FLOOR, GGML, OURS
from bankml.bench.statistics import p95, paired_ratio
from bankml.lab.pictures import op_race_plot
from bankml.lab.standings import RIVAL_COLUMNS, Standings, best_shipped, rivals, with_rival_cells
from bankml.report import tables
from bankml.report.canvas import Plot
from bankml.report.document import Block, Heading, Notice, Paragraph, Picture
from bankml.report.frames import figures, table_of
from bankml.report.provenance import machine_rows, provenance_blocks, software_rows, validity_row
from bankml.report.wording import Row, counted, size

_COLUMNS = {
    "contender": ("Kernel", "text"),
    "us": ("Median µs", "figures"),
    "p95_us": ("p95 µs", "figures"),
    "gb_per_s": ("GB/s", "figures"),
    "share_of_floor": ("Of floor", "{:.0%}"),
    **RIVAL_COLUMNS,
}


class OpStandings(Standings):
    """Times are for one call, which is one layer's."""

    record: OpRecord

    def _measured(self) -> pd.DataFrame:
        return pd.DataFrame([row for race in self.record.races for row in self._race_rows(race)])

    def _race_rows(self, race: OpRace) -> Iterator[dict[str, Any]]:
        floors = [np.median(call_seconds(race, entry)) for entry in race.entries if entry.role == FLOOR]
        ggml = next((call_seconds(race, entry) for entry in race.entries if entry.role == GGML), None)
        for entry in (entry for entry in race.entries if entry.role != FLOOR):
            median = float(np.median(seconds := call_seconds(race, entry)))
            check = self._by_label[entry.label].check if entry.label in self._by_label else None
            compared = check is not None and check.compared_rows > 0
            speedup = None if ggml is None or entry.role == GGML else paired_ratio(ggml, seconds)
            yield {
                "section": race.section,
                "tokens": race.tokens,
                "depth": self.record.depth,
                "threads": self.record.threads,
                "rounds": len(seconds),
                "contender": entry.label,
                "role": entry.role,
                "ms": median * 1e3,
                "p95_ms": p95(seconds) * 1e3,
                "gb_per_s": race.nbytes / median / 1e9 if floors else np.nan,
                "share_of_floor": min(floors) / median if floors else np.nan,
                **tables.ratio_columns("speedup", speedup),
                "exact_rows": check.exact_rows if check and compared else np.nan,
                "compared_rows": check.compared_rows if check and compared else np.nan,
            }

    def _seconds(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        for race in self.record.races:
            yield race.tokens, {e.label: call_seconds(race, e) for e in race.entries if e.role == OURS}

    def _sentences(self, row: Row, prompt: Row | None) -> Iterator[str]:
        yield self._passes(row, "outputs")
        where = f"On {counted(row['threads'], 'thread')}{self._at_depth}"
        yield f"{where}, a lone token takes {figures(row['ms'] * 1e3)} µs a call{rivals(row)}."
        if pd.notna(row["share_of_floor"]):
            yield f"It reads the cache at {row['share_of_floor']:.0%} of the memory floor."
        if prompt:
            took = f"{figures(prompt['ms'] * 1e3)} µs"
            yield f"A prompt of {prompt['tokens']} tokens takes {took}{rivals(prompt)}."

    def _cautions(self) -> Iterator[Notice]:
        decode = self._rows[self._rows["section"] == DECODE]
        if GGML not in set(decode["role"]):
            missing = self.record.software.ggml_flags is None
            yield Notice(
                "ggml was not raced.", "It is not installed." if missing else "It has no such op of its own."
            )
        if self.record.depth is not None and decode["share_of_floor"].isna().all():
            yield Notice(
                "This ran in cache.", "So shallow a KV cache is not read from memory here, as a model's is."
            )
        if (decode["share_of_floor"] > 1).any():
            yield Notice("The floor is too low.", "A kernel read memory faster than the best pattern did.")

    def _plot(self) -> Plot:
        title = f"{self.record.op}{self._at_depth}, on {counted(self.record.threads, 'thread')}"
        note = " · ".join(["INVALID RUN"] * bool(self.record.invalid_reasons) + [self._subject])
        return op_race_plot(self._rows[self._rows["section"] == DECODE], self._by_label, title, note)

    def _details(self, with_provenance: bool) -> Iterator[Block]:
        record = self.record
        yield Picture(self._plot().png(), "One call, for a lone token.")
        for race in record.races:
            own = with_rival_cells(self._rows[self._rows["section"] == race.section])
            yield Heading(race.section.capitalize())
            yield Paragraph(
                f"{counted(race.tokens, 'token')}{self._at_depth}, on {self._subject}. A call reads "
                f"{size(race.nbytes)}, and each of {counted(len(race.entries[0].pass_ns), 'paired round')} "
                f"makes {counted(race.calls, 'call')}." + best_shipped(own)
            )
            yield table_of(own.assign(us=own["ms"] * 1e3, p95_us=own["p95_ms"] * 1e3), _COLUMNS)
        if with_provenance:
            rows = [("Measured", record.created), validity_row(record.invalid_reasons)]
            yield from provenance_blocks(
                [*rows, *machine_rows(record.machine), *software_rows(record.software)]
            )

    def _samples(self) -> pd.DataFrame:
        rows = [
            (number, race.section, race.threads, race.tokens, race.calls, entry.label, entry.role, round_, ns)
            for number, race in enumerate(self.record.races)
            for entry in race.entries
            for round_, ns in enumerate(entry.pass_ns)
        ]
        columns = ["race", "section", "threads", "tokens", "calls", "contender", "role", "round", "ns"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def _at_depth(self) -> str:
        return "" if self.record.depth is None else f" at depth {self.record.depth:,}"

    @property
    def _subject(self) -> str:
        words = {"attention": "{} heads on {} KV heads of {}", "rope": "{} heads of {}"}
        shape = words.get(self.record.op, "rows of {:,}").format(*self.record.shape)
        return f"synthetic inputs with {self.record.model}'s {shape}"
