"""The tables, sentences and picture of a race of matmul kernels."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, GGML, LADDER, OURS, PEER, PREFILL, Race, RunRecord
from bankml.lab.standings import Standings, rival_headers
from bankml.matmul.catalogue import resolve_kernel
from bankml.matmul.rungs import SETS
from bankml.report import advice, ladder, matmuls, rates, setting, tables
from bankml.report.canvas import OUR_COLOURS, Plot, label
from bankml.report.cautions import cautions
from bankml.report.document import Block, Notice, Table
from bankml.report.frames import Headers, Row
from bankml.report.provenance import provenance
from bankml.report.wording import counted, size
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

_TIME: Headers = {"time": ("ms", tables.time_text)}
_IN_CACHE = {"in_cache_gb_per_s": ("In cache, GB/s", "figures")}
_SAME_AS_LEAD = ["shipped", "over_shipped", "over_shipped_low", "over_shipped_high"]


class MatmulStandings(Standings):
    record: RunRecord

    def _measured(self) -> pd.DataFrame:
        rows = pd.concat([ladder.table(self.record), matmuls.table(self.record)], ignore_index=True)
        return rows.assign(section=rows["section"].replace(LADDER, DECODE)).drop(columns=_SAME_AS_LEAD)

    def _timed(self) -> dict[str, Race]:
        return {DECODE if r.section == LADDER else PREFILL: r for r in self.record.section(LADDER, PREFILL)}

    def _seconds(self) -> dict[str, dict[str, np.ndarray]]:
        return {
            section: {
                entry.label: rates.pass_seconds(self.record, race, entry)
                for entry in race.with_role(OURS, GGML, PEER)
                if not rates.on_software(self.record, entry)
            }
            for section, race in self._timed().items()
        }

    def _label_of(self, contender: str | Kernel | OpKernel) -> str:
        """The name of a set, such as "fast", means its rung."""
        name = super()._label_of(contender)
        if name not in SETS or name in self._by_label:
            return name
        return resolve_kernel(self.candidates[0].kernel.format, name).name

    @property
    def _guests(self) -> Collection[str]:
        return self.record.builds if self.record else ()

    def _facts(self) -> tuple[setting.Fact, list[setting.Fact]]:
        threads = self._timed()[DECODE].threads
        return setting.model_fact(self.record), [
            *setting.build_facts(self.record.builds),
            *setting.limit_facts(self.record, threads),
        ]

    def _table(self, rows: pd.DataFrame, title: str, whole: bool) -> Table:
        decode = rows["section"].iloc[0] == DECODE
        columns: Headers = {"contender": (title, "text")}
        columns |= {"gb_per_s": ("GB/s", "figures")} if decode else _TIME
        columns |= rival_headers(rows) | tables.LIMIT_COLUMNS
        if whole:
            columns |= tables.BOUND_COLUMN | _IN_CACHE | _TIME | {"exact": ("ggml's bits", tables.exact_text)}
        return tables.shown(rows, columns, self._timed()[DECODE].in_cache)

    def _work(self, section: str) -> str:
        race = self._timed()[section]
        return (
            f"{counted(race.tokens, 'token')} through {counted(len(race.matmuls), 'matmul')} "
            f"({size(race.nbytes)}), with the preparation of activations"
        )

    def _limit(self, row: Row) -> str:
        return "" if pd.isna(row["bound_by"]) else advice.what_binds(row, row["contender"])

    def _cautions(self) -> Iterator[Notice]:
        if self.record.gpu and self.record.gpu.software:
            yield Notice("A software renderer.", "For the kernels that ran on it, no speed is claimed.")
        prefilled = set(self._rows.loc[self._rows["section"] == PREFILL, "contender"])
        if names := [row["contender"] for row in self._own_rows(DECODE) if row["contender"] not in prefilled]:
            who = ", ".join(names) if len(names) < 4 else counted(len(names), "kernel")
            yield Notice("Prefill was not timed", f"for {who}, as that needs a matmul function.")
        yield from cautions(self.record)

    def _plot(self) -> Plot:
        rows, threads = ladder.table(self.record).sort_values("ms"), self._timed()[DECODE].threads
        title = f"{label(self.record.model.main_format)} kernels, one token on {counted(threads, 'thread')}"
        return ladder.draw_rungs(self.record, rows, title, dict.fromkeys(self._by_label, OUR_COLOURS[0]))

    def _provenance(self) -> Iterator[Block]:
        return provenance(self.record)

    def _samples(self) -> pd.DataFrame:
        return tables.samples(self.record)
