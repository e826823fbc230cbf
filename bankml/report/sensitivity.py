"""`bankml.sensitivity` and the Sensitivity that it returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import pandas as pd

from bankml.architectures.storage import place_of
from bankml.bench.statistics import skewed_mean_of
from bankml.errors import BankmlError
from bankml.gguf import Format
from bankml.quantising import sensitivity as measuring
from bankml.report.canvas import Plot
from bankml.report.document import Block, Notice, Paragraph, Table
from bankml.report.frames import interval_columns
from bankml.report.layer_maps import sensitivity_map
from bankml.report.shown import Shown, returning
from bankml.report.wording import counted, synthetic_label

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Sensitivity(Shown):
    """The KL divergence, in nats, that comes of quantising one matrix alone. Intervals are 95%."""

    _record: measuring.Sensitivities

    @property
    def table(self) -> pd.DataFrame:
        """A row for each matrix and format. `stored_as` is the format's stand-in where it does not fit."""
        rows = [
            {
                "tensor": trial.tensor,
                **dict(zip(("layer", "kind"), place_of(trial.tensor), strict=True)),
                "format": str(trial.format),
                "stored_as": str(trial.stored_as),
                "weights": prod(trial.shape),
                "bytes": prod(trial.shape[:-1]) * trial.stored_as.row_bytes(trial.shape[-1]),
                **interval_columns("kl", skewed_mean_of(trial.kl)),
            }
            for trial in self._record.trials
        ]
        return pd.DataFrame(rows).astype({"layer": "Int64"})

    def plot(self, format: str | Format | None = None) -> Plot:
        """A heat map of layers by kinds of matrix: for each format on one scale, or for this one."""
        table = self.table
        if format is not None:
            known = ", ".join(table["format"].unique())
            if (table := table[table["format"] == str(format).upper()]).empty:
                raise BankmlError(f"{str(format)!r} was not tried; the formats are {known}")
        return sensitivity_map(table, self._subject())

    def _subject(self) -> str:
        record = self._record
        model = record.model + synthetic_label(record.model, record.synthetic)
        return f"{model} against {record.reference}, on {len(record.trials[0].kl):,} tokens"

    def _blocks(self) -> Iterator[Block]:
        record, table = self._record, self.table
        yield Paragraph(
            f"{self._subject()} from {counted(record.windows, 'window')} of {record.window:,}, "
            f"{'with' if record.with_imatrix else 'without'} an importance matrix. Each figure is the KL "
            "divergence, in nats, of one matrix quantised alone."
        )
        if record.reference_is_quantised:
            yield Notice(
                "The reference is quantised.",
                "Any change shifts its rounding of activations in every later layer, and that adds to each "
                "figure. Start from F16 or BF16.",
            )
        formats = list(table["format"].unique())
        stand_in = (" as " + table["stored_as"]).where(table["stored_as"] != table["format"], "")
        cells = table.assign(cell=table["kl"].map("{:.2g}".format) + stand_in)
        worst = table.groupby("tensor", sort=False)["kl"].sum().nlargest(_SHOWN).index
        rows = cells.pivot(index="tensor", columns="format", values="cell").loc[worst, formats]
        sums = table.groupby("format")["kl"].sum()[formats].map("{:.2g}".format)
        body = [[str(name).removesuffix(".weight"), *row] for name, row in rows.iterrows()]
        body.append([f"sum of all {table['tensor'].nunique()}", *sums])
        yield Table(["most sensitive", *formats], body, [False, *[True] * len(formats)])
        yield Paragraph(f"The reference ran {record.kernels}.")


sensitivity = returning(Sensitivity, measuring.sensitivity)
