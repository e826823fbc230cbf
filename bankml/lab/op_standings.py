"""The tables, sentences and picture of a race of one op's kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.op_races import OpRace, OpRecord, call_seconds
from bankml.bench.records import DECODE, FLOOR, GGML
from bankml.bench.statistics import p95, paired_ratio
from bankml.conformance.ops import SPECS
from bankml.lab.standings import Standings, rival_headers
from bankml.report import ratios, setting, tables
from bankml.report.bars import Bar, bar_plot
from bankml.report.canvas import GGML_COLOUR, MUTED, OUR_COLOURS, Plot, label
from bankml.report.document import Block, Notice, Table
from bankml.report.frames import Headers, Row, figures, share
from bankml.report.provenance import machine_rows, provenance_blocks, software_rows, validity_row
from bankml.report.wording import counted, size, with_ratio

_DETAILS: Headers = {"gb_per_s": ("GB/s", "figures"), "exact": ("ggml's bits", tables.exact_text)}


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
                **ratios.ratio_columns("speedup", speedup),
                "valid": not self.record.invalid_reasons,
                "exact_rows": check.exact_rows if check and compared else np.nan,
                "compared_rows": check.compared_rows if check and compared else np.nan,
            }

    def _timed(self) -> dict[str, OpRace]:
        return {race.section: race for race in self.record.races}

    def _seconds(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            section: {entry.label: call_seconds(race, entry) for entry in race.entries if entry.role != FLOOR}
            for section, race in self._timed().items()
        }

    def _facts(self) -> tuple[setting.Fact, list[setting.Fact]]:
        reads = [entry.read_rate for entry in self._timed()[DECODE].entries if entry.role == FLOOR]
        floor = [("Floor", f"memory reads {figures(max(reads) / 1e9)} GB/s")] if reads else []
        return ("Inputs", self._subject + self._at_depth), floor

    def _table(self, rows: pd.DataFrame, title: str, whole: bool) -> Table:
        columns = {"contender": (title, "text"), "us": ("µs a call", "figures")} | rival_headers(rows)
        columns |= tables.LIMIT_COLUMNS | (_DETAILS if whole else {})
        return tables.shown(rows.assign(us=rows["ms"] * 1e3), columns)

    def _work(self, section: str) -> str:
        race = self._timed()[section]
        tokens, calls = counted(race.tokens, "token"), counted(race.calls, "call")
        return f"{tokens}: {calls} that each read {size(race.nbytes)}"

    def _limit(self, row: Row) -> str:
        name, floor, read = row["contender"], row["share_of_floor"], SPECS[self.record.op].streams
        return "" if pd.isna(floor) else f"{name} reads {read} at {share(floor)} of the floor."

    def _cautions(self) -> Iterator[Notice]:
        decode = self._rows[self._rows["section"] == DECODE]
        if GGML not in set(decode["role"]):
            missing = self.record.software.ggml_flags is None
            yield Notice(
                "ggml was not raced.", "It is not installed." if missing else "It has no such op of its own."
            )
        if (read := SPECS[self.record.op].streams) and decode["share_of_floor"].isna().all():
            yield Notice(
                "This ran in cache.", f"At this size {read} is not read from memory here, as a model's is."
            )
        if (decode["share_of_floor"] > 1).any():
            yield Notice("The floor is too low.", "A kernel read memory faster than the best pattern did.")

    def _plot(self) -> Plot:
        title = f"{self.record.op}{self._at_depth}, on {counted(self.record.threads, 'thread')}"
        note = " · ".join(["INVALID RUN"] * bool(self.record.invalid_reasons) + [self._subject])
        colours = dict.fromkeys(self._by_label, OUR_COLOURS[0]) | {GGML: GGML_COLOUR}
        bars = []
        for row in self._rows[self._rows["section"] == DECODE].sort_values("ms").to_dict("records"):
            name, rate = row["contender"], 1 / row["ms"]
            text, colour = with_ratio(figures(rate), row), colours.get(name, MUTED)
            bars.append(Bar(name, rate, text, colour, limit=rate / row["share_of_floor"]))
        return bar_plot(title, label(note, 120), {"": bars}, "calls a millisecond")

    def _provenance(self) -> Iterator[Block]:
        record = self.record
        rows = [("Measured", record.created), validity_row(record.invalid_reasons)]
        return provenance_blocks([*rows, *machine_rows(record.machine), *software_rows(record.software)])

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
        shape = SPECS[self.record.op].words.format(*self.record.shape)
        return f"synthetic inputs with {self.record.model}'s {shape}"
