"""`bankml.quality` and the Quality that it returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.statistics import Estimate, geometric_mean_of, mean_of, rate_of, skewed_mean_of
from bankml.errors import BankmlError
from bankml.report.canvas import Plot
from bankml.report.document import Block, Bullets, Notice, Paragraph
from bankml.report.frames import estimates_table, interval_columns
from bankml.report.quality_plot import speed_against_quality
from bankml.report.shown import Shown, returning
from bankml.report.wording import counted
from bankml.scoring import measure
from bankml.scoring.measure import DECODE, PATHS, Scores

_SIDE = {"side": ("side", "text"), "path": ("path", "text")}
_MEANS = {
    "perplexity": ("perplexity", "{:.4g}"),
    "perplexity_ratio": ("against the reference's", "{:.4f}"),
    "kl": ("KL divergence, nats", "{:.3g}"),
    "same_top": ("same top token", "{:.1%}"),
    "tokens_per_s": ("tokens/s", "figures"),
}
_PERCENTILES = np.array([100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0])
_TAILS = {"kl_median": 50, "kl_90": 90, "kl_99": 99, "kl_99_9": 99.9, "kl_max": 100}


@dataclass(frozen=True, repr=False)
class Quality(Shown):
    """How well each side predicts a text, and how closely it follows the reference. Intervals are 95%."""

    _record: Scores

    @property
    def table(self) -> pd.DataFrame:
        """A row for each side and path, the reference first. Each measure has a `_low` and a `_high`."""
        rows = []
        for (label, path), scores in self._record.scores.items():
            side, row = self._record.sides[label], dict[str, Any](side=label, path=path)
            for name, estimate in self._estimates(label, path).items():
                row |= interval_columns(name, estimate)
            row |= self._tails(label, path)
            rated = path == DECODE and not side.faults
            row["tokens_per_s"] = 1 / np.median(scores["seconds"]) if rated else np.nan
            about = {name: value for name, value in vars(side).items() if name not in ("weights", "faults")}
            rows.append(row | about)
        return pd.DataFrame(rows)

    @property
    def tokens(self) -> pd.DataFrame:
        """A row for each side, path and scored token. `surprise` is minus its log-probability, in nats."""
        texts = self._record.tokens
        frames = (
            pd.DataFrame(
                {"side": label, "path": path, "number": range(len(texts)), "token": texts}
                | {name: scores[name] for name in ("surprise", "kl", "same_top")}
                | {"delta_p": self._delta_p(label, path)}
            )
            for (label, path), scores in self._record.scores.items()
        )
        return pd.concat(frames, ignore_index=True)

    @property
    def percentiles(self) -> pd.DataFrame:
        """llama-perplexity's, from the maximum to the minimum, of each candidate's `kl` and `delta_p`."""
        tokens = self.tokens[lambda frame: frame["side"] != next(iter(self._record.sides))]
        shares = tokens.groupby(["side", "path"], sort=False)[["kl", "delta_p"]].quantile(_PERCENTILES / 100)
        frame = shares.rename_axis(["side", "path", "percentile"]).reset_index()
        return frame.assign(percentile=np.resize(_PERCENTILES, len(frame)))

    def difference(self, side: str, other: str, path: str = DECODE) -> Estimate:
        """`side`'s KL divergence minus `other`'s. Pairing by token makes this tighter than either alone."""
        return mean_of(self._scores(side, path)["kl"] - self._scores(other, path)["kl"])

    def plot(self) -> Plot:
        """Decoding speed against KL divergence."""
        rows = self.table.query("path == @DECODE")
        if rows.empty:
            raise BankmlError("the plot shows decoding speed, so it needs the decode path")
        return speed_against_quality(rows, self._subject())

    def _scores(self, label: str, path: str) -> np.ndarray:
        if (label, path) not in self._record.scores:
            known = ", ".join(f"{side!r} in {path}" for side, path in self._record.scores)
            raise BankmlError(f"{label!r} was not scored in {path!r}; there are {known}")
        return self._record.scores[label, path]

    def _delta_p(self, label: str, path: str) -> np.ndarray:
        """The probability that it gives each of the text's tokens, minus the reference's."""
        own, reference = (self._scores(side, path) for side in (label, next(iter(self._record.sides))))
        return np.asarray(np.exp(-own["surprise"]) - np.exp(-reference["surprise"]))

    def _tails(self, label: str, path: str) -> dict[str, float]:
        if label == next(iter(self._record.sides)):
            return {}
        kl = np.percentile(self._scores(label, path)["kl"], list(_TAILS.values())).tolist()
        rms = float(np.sqrt(np.square(self._delta_p(label, path)).mean()))
        return dict(zip(_TAILS, kl, strict=True)) | {"delta_p_rms": rms}

    def _estimates(self, label: str, path: str) -> dict[str, Estimate]:
        scores, reference = self._scores(label, path), self._scores(next(iter(self._record.sides)), path)
        perplexity = {"perplexity": geometric_mean_of(scores["surprise"])}
        if scores is reference:
            return perplexity
        return perplexity | {
            "perplexity_ratio": geometric_mean_of(scores["surprise"] - reference["surprise"]),
            "kl": skewed_mean_of(scores["kl"]),
            "same_top": rate_of(scores["same_top"]),
            "delta_p": mean_of(self._delta_p(label, path)),
        }

    def _subject(self) -> str:
        record = self._record
        models = " and ".join(dict.fromkeys(side.model for side in record.sides.values()))
        return f"{models} on {len(record.tokens):,} tokens"

    def _blocks(self) -> Iterator[Block]:
        record = self._record
        yield Paragraph(
            f"{self._subject()}, from {counted(record.windows, 'window')} of {record.window:,}. "
            f"The reference is {next(iter(record.sides))}. Brackets hold 95% intervals."
        )
        if any(side.synthetic for side in record.sides.values()):
            yield Notice("Synthetic weights.", "Perplexity means nothing here.")
        for name, side in record.sides.items():
            if side.faults:
                text = f"{name} gets no speed, as it runs {', '.join(side.faults)}."
                yield Notice("A kernel failed its check.", text, severe=True)
        yield estimates_table(self.table.to_dict("records"), _SIDE | _MEANS)
        tails = zip(_TAILS, ("median KL", "90%", "99%", "99.9%", "maximum"), strict=True)
        columns = _SIDE | {"bits_per_weight": ("bits a weight", "{:.2f}")}
        columns |= {name: (header, "{:.3g}") for name, header in tails}
        columns |= {"delta_p": ("mean Δp", "{:+.2%}"), "delta_p_rms": ("RMS Δp", "{:.2%}")}
        candidates = self.table.dropna(subset="kl").drop(columns=["delta_p_low", "delta_p_high"])
        yield estimates_table(candidates.to_dict("records"), columns)
        if same_file := list(self._same_file_verdicts()):
            yield Bullets(same_file)
        yield Bullets(
            [f"{name}: {side.kernels}; threads {side.threads}" for name, side in record.sides.items()]
        )

    def _same_file_verdicts(self) -> Iterator[str]:
        _, *candidates = self._record.sides.items()
        for (label, side), (other, other_side) in combinations(candidates, 2):
            for path in PATHS:
                if side.weights == other_side.weights and (label, path) in self._record.scores:
                    gap = self.difference(label, other, path)
                    verdict = "closer" if gap.high < 0 else "further" if gap.low > 0 else "no difference"
                    shown = "{:.3g} [{:.3g}, {:.3g}]".format(*gap)
                    yield f"KL of {label} minus {other} in {path}: {shown}, {verdict}"


quality = returning(Quality, measure.quality)
