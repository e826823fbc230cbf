"""`bankml.mix` and the Mix that it returns."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bankml import outputs
from bankml.architectures.storage import place_of
from bankml.bench.statistics import Estimate, median_interval, ratio_of_means
from bankml.engine import Engine
from bankml.errors import BankmlError
from bankml.gguf import Format
from bankml.gguf.formats import missing_from_ggml
from bankml.gguf.importance import Imatrix
from bankml.gguf.mixtures import MIXED
from bankml.gguf.requantised import Requantised
from bankml.gguf.writer import write_gguf
from bankml.hub.recipes import TENSOR_TYPES, tensor_types
from bankml.hub.writing import check_place
from bankml.outputs import Output
from bankml.quantising import mixing
from bankml.quantising.mixing import CONTROL, Mixed
from bankml.quantising.speeds import DEPTH
from bankml.report.canvas import Plot, label
from bankml.report.document import Block, Bullets, Notice, Paragraph, printable
from bankml.report.frames import Headers, estimates_table, figures, interval_columns
from bankml.report.layer_maps import recipe_map
from bankml.report.mix_plot import trade_offs
from bankml.report.provenance import cpu_name
from bankml.report.quality import Quality
from bankml.report.shown import Shown, returning
from bankml.report.wording import counted, synthetic_label
from bankml.scoring.measure import PREFILL


@dataclass(frozen=True, repr=False)
class Mix(Shown):
    """A recipe, with its check on text that the search did not see. Intervals are 95%."""

    _record: Mixed

    @property
    def recipe(self) -> dict[str, Format]:
        """Each matrix's format, as `with_formats` and `convert` take them."""
        return dict(self._record.found.recipe)

    @property
    def engine(self) -> Engine:
        return self._record.engine

    @property
    def imatrix(self) -> Imatrix:
        return self._record.found.imatrix

    @property
    def quality(self) -> Quality:
        """Of the mix and its rivals, on the held-out text."""
        return Quality(self._record.scores)

    @property
    def predicted_tokens_per_s(self) -> float | None:
        """From kernel times, which only a budget of speed measures."""
        seconds = self._record.found.predicted_seconds
        return None if seconds is None else 1 / seconds

    @property
    def table(self) -> pd.DataFrame:
        """A row for the mix, then for each rival. `kl_ratio` is the mix's KL divergence over the row's."""
        record, rows = self._record, []
        measures = "bits_per_weight", "perplexity", "kl", "kl_low", "kl_high", "same_top"
        for row in self.quality.table.to_dict("records")[1:]:
            name, seconds = row["side"], median_interval(record.timings.seconds[row["side"]])
            kl = (record.scores.scores[side, PREFILL]["kl"] for side in (MIXED, name))
            ratio = Estimate(np.nan, np.nan, np.nan) if name == MIXED else ratio_of_means(*kl)
            rows.append(
                {"name": name, "file_bytes": record.nbytes[name], **{key: row[key] for key in measures}}
                | interval_columns("kl_ratio", ratio)
                | interval_columns("tokens_per_s", (1 / seconds.median, 1 / seconds.high, 1 / seconds.low))
                | {"kernels": row["kernels"]}
            )
        return pd.DataFrame(rows)

    @property
    def tensors(self) -> pd.DataFrame:
        """A row for each matrix, with its share of the predicted KL divergence."""
        found, tensors = self._record.found, self.engine.file.tensors
        rows = [
            (n, *place_of(n), str(f), tensors[n].nbytes, found.losses[n]) for n, f in found.recipe.items()
        ]
        columns = "tensor", "layer", "kind", "format", "bytes", "predicted_kl"
        return pd.DataFrame(rows, columns=columns).astype({"layer": "Int64"})

    @property
    def arguments(self) -> list[str]:
        """For llama-quantize, before the files' names. With the same --imatrix it writes the same tensors."""
        if missing := missing_from_ggml(self.recipe.values()):
            raise BankmlError(f"llama-quantize cannot make this mix: {missing}")
        return [word for rule in tensor_types(self.recipe) for word in ("--tensor-type", rule)]

    def convert(self, path: str | os.PathLike[str]) -> None:
        """Writes the GGUF file, from the very tensors that were checked."""
        file, out = self.engine.file, Path(path).expanduser()
        assert isinstance(file, Requantised)
        check_place(str(file.origin.path), out)
        write_gguf(out, file.metadata, file.pending(), file.value_types)

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        """For `bankml convert --recipe`, and for llama-quantize's --tensor-type-file."""
        if Path(path).suffix.lower() == ".json":
            raise BankmlError(
                f"cannot write {path}: a recipe is llama-quantize's REGEX=TYPE lines, so end it in .txt"
            )
        text = "".join(f"{rule}\n" for rule in tensor_types(self.recipe))
        outputs.write({Output(Path(path).expanduser(), TENSOR_TYPES): text.encode()})

    def plot(self) -> Plot:
        """KL divergence against size, and against decoding speed."""
        record = self._record
        marks = ["INVALID TIMINGS"] * bool(self._disturbances()) + [label(self._subject(), 70)]
        about = " · ".join([*marks, f"bankml's kernels, {counted(self.engine.threads, 'thread')}"])
        budgets = record.found.size, record.tokens_per_s
        return trade_offs(self.table, record.found.by_size, record.found.by_speed, budgets, about)

    def plot_recipe(self) -> Plot:
        """Each matrix's format, as layers by kinds."""
        return recipe_map(self.recipe, self._subject())

    def __repr__(self) -> str:
        return f"<Mix of {printable(self._subject())}: {_megabytes(self._record.nbytes[MIXED])} MB>"

    def _subject(self) -> str:
        return self.engine.name + synthetic_label(self.engine.name, self.engine.file.synthetic)

    def _disturbances(self) -> list[str]:
        times = self._record.found.times
        return list(
            dict.fromkeys([*(times.disturbances if times else ()), *self._record.timings.disturbances])
        )

    def _blocks(self) -> Iterator[Block]:
        record, table = self._record, self.table
        yield Paragraph(self._verdict(table), lead=True)
        if disturbances := self._disturbances():
            yield Notice("The timings are invalid:", f"{'; '.join(disturbances)}.", severe=True)
        elif record.tokens_per_s:
            yield self._speed_verdict(table.iloc[0], record.tokens_per_s)
        if record.reference_is_quantised:
            yield Notice(
                "The source is quantised.", "Its loss stays, and is in no figure here. Start from F16."
            )
        columns: Headers = {
            "name": ("model", "text"),
            "megabytes": ("MB", lambda row: _megabytes(row["file_bytes"])),
            "bits_per_weight": ("bits a weight", "{:.2f}"),
            "kl": ("KL divergence, nats", "{:.3g}"),
            "kl_ratio": ("mix's KL ÷ this", "{:.2f}"),
            "same_top": ("same top token", "{:.1%}"),
            "tokens_per_s": ("tokens/s", "figures"),
        }
        if table["kl_ratio"].isna().all():  # as without rivals
            del columns["kl_ratio"]
        yield estimates_table(table.to_dict("records"), columns)
        yield Bullets(list(self._method()))

    def _verdict(self, table: pd.DataFrame) -> str:
        own, rivals = table.iloc[0], table.iloc[1:].dropna(subset="kl_ratio")
        start = f"This mix of {self._subject()} is {_megabytes(own['file_bytes'])} MB."
        if self._record.is_unchanged:
            return f"{self._subject()} is within the budget as it is, so this mix changes no matrix."
        if rivals.empty:
            return start
        rival = rivals.loc[(rivals["file_bytes"] - own["file_bytes"]).abs().idxmin()]
        ratio, low, high = (rival[f"kl_ratio{end}"] for end in ("", "_low", "_high"))
        if high < 1:
            gap = f"{1 - ratio:.0%} less KL divergence ({1 - high:.0%} to {1 - low:.0%}) than"
        elif low > 1:
            gap = f"{ratio - 1:.0%} more KL divergence ({low - 1:.0%} to {high - 1:.0%}) than"
        else:
            gap = "no difference in KL divergence from"
        more = rival["file_bytes"] / own["file_bytes"] - 1
        size = (
            "the same size" if abs(more) < 5e-4 else f"{abs(more):.1%} {'larger' if more > 0 else 'smaller'}"
        )
        return f"{start} On held-out text it has {gap} {rival['name']}, which is {size}."

    def _speed_verdict(self, own: pd.Series, asked: float) -> Block:
        times, predicted = self._record.found.times, self.predicted_tokens_per_s
        assert times
        assert predicted
        drift = times.control_seconds / float(np.median(self._record.timings.seconds[CONTROL])) - 1
        text = (
            f"It decodes {figures(own['tokens_per_s'])} tokens/s, {own['tokens_per_s'] / predicted - 1:+.1%} "
            f"from the predicted {figures(predicted)}, for a budget of {asked:g}. Between the two timings, "
            f"the machine's own speed moved by {drift:+.1%}."
        )
        return Notice("It misses the speed.", text) if own["tokens_per_s_high"] < asked else Paragraph(text)

    def _method(self) -> Iterator[str]:
        record, scores = self._record, self._record.scores
        counts = Counter(map(str, self.recipe.values()))
        yield f"Matrices: {', '.join(f'{count} {name}' for name, count in counts.most_common())}."
        given = ". It was given, and may have seen the held-out text" * record.imatrix_was_given
        yield (
            f"KL divergence is from the source ({next(iter(scores.sides.values())).format}) on "
            f"{len(scores.tokens):,} held-out tokens, with 95% intervals. One importance matrix served "
            f"throughout{given}."
        )
        yield (
            f"Speed is of bankml's kernels at depth {DEPTH}, on {counted(self.engine.threads, 'thread')} "
            f"of {cpu_name(record.machine)}. The mix runs {self.engine.model.summary}."
        )
        resumed = ", with results from an earlier one," * bool(record.found.reused)
        yield (
            f"The search{resumed} took {record.search_seconds:,.0f} s, and quantising and checking "
            f"{record.check_seconds:,.0f} s."
        )


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f}" if nbytes >= 10**8 else f"{nbytes / 1e6:#.4g}"


mix = returning(Mix, mixing.mix)
