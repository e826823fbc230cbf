"""The result of a race or a sweep, as tables, a picture and a verdict for a pull request."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bankml.bench.records import DECODE, GGML
from bankml.bench.statistics import Ratio, paired_ratio
from bankml.conformance.draft import Version
from bankml.conformance.result import kind_of, named_with_code
from bankml.conformance.saving import SAVED_KERNEL
from bankml.errors import BankmlError
from bankml.lab.candidates import Candidate
from bankml.lab.sources import sources_of
from bankml.report import document, method, ratios, setting, tables
from bankml.report.canvas import Plot
from bankml.report.cautions import invalidity
from bankml.report.document import (
    Block,
    Columns,
    Document,
    Facts,
    Folded,
    Heading,
    Notice,
    Paragraph,
    Picture,
    Table,
)
from bankml.report.export import ReportFiles
from bankml.report.frames import Headers, Row, to_csv
from bankml.report.kinds import RACE_SAMPLES
from bankml.report.markdown import to_markdown
from bankml.report.plain import to_text
from bankml.report.wording import counted
from bankml_kernels.matmul.kernel import Kernel
from bankml_kernels.ops import OpKernel

_FILES = ReportFiles("race", r"\S+: ", {"samples.csv": RACE_SAMPLES})
_FAILURE_LENGTH = 400
_LEADERS = 5  # of the kernels entered, on the first screen


@dataclass(frozen=True, repr=False)
class Standings(ABC):
    """`record` holds the raw samples. It is None if no kernel passed its check."""

    candidates: tuple[Candidate, ...]
    record: Any

    @property
    def passed(self) -> bool:
        """Whether every kernel that was entered is right."""
        return all(candidate.check.passed for candidate in self.candidates)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each section and contender. `speedup` is over ggml, and `lead` is over `rival`."""
        return self._rows.copy()

    @property
    def best(self) -> Kernel | OpKernel:
        """Of those entered, the one with the shortest median for a lone token."""
        if self.record is None:
            raise BankmlError("no kernel passed its check, so none is best")
        kernel: Kernel | OpKernel = self._by_label[self._own_rows(DECODE)[0]["contender"]].kernel
        return kernel

    @property
    def verdict(self) -> str:
        """The first screen, as text."""
        return to_text(self._opening())

    @property
    def markdown(self) -> str:
        """For a pull request: the first screen, the tables, and what they were measured on."""
        return to_markdown(self._report(with_plot=False))

    def ratio(self, a: str | Kernel | OpKernel, b: str | Kernel | OpKernel, section: str = DECODE) -> Ratio:
        """The speed of contender `a` over `b`, paired by round: its `median`, and a 95% `low` and `high`.

        Each is a kernel that was entered, or is named as in `table`. `section` is "decode" or "prefill".
        """
        a, b = map(self._label_of, (a, b))
        wrong = {c.label: _problem(c) for c in self.candidates if not c.check.passed}
        ratios.check_names((a, b), dict.fromkeys(self._rows.get("contender", ())), wrong)
        if section not in (seconds := self._seconds()):
            raise BankmlError(f"this race timed {' and '.join(map(repr, seconds))}, and not {section!r}")
        for name in (name for name in (a, b) if name not in seconds[section]):
            raise BankmlError(
                f"{name!r} has no speed in {section}; {', '.join(map(repr, seconds[section]))} do"
            )
        return paired_ratio(seconds[section][b], seconds[section][a])

    def _label_of(self, contender: str | Kernel | OpKernel) -> str:
        if isinstance(contender, str):
            return contender
        for each in self.candidates:
            is_current = isinstance(each.kernel, Version) and not each.kernel.is_outdated
            if contender is each.kernel or (is_current and contender is each.kernel.draft):
                return each.label
        raise BankmlError(f"{contender!r} did not race as it is now; name a contender as in the table")

    def plot(self) -> Plot:
        if self.record is None:
            raise BankmlError("no kernel passed its check, so nothing was timed")
        return self._plot()

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes race.md, race.html and every timed pass as samples.csv; returns the Markdown's path.

        Each kernel of yours, as it was raced, is in the page and in race_NAME.py.
        """
        folder, report = Path(folder).expanduser(), self._report()
        samples = self._samples() if self.record else pd.DataFrame()
        listings, modules = sources_of(self.candidates)
        files = replace(_FILES, beside={**_FILES.beside, **dict.fromkeys(modules, SAVED_KERNEL)})
        report = replace(report, blocks=[*report.blocks, *listings])
        return files.write(folder, report, {"samples.csv": to_csv(samples), **modules}).with_suffix(".md")

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return document.to_html_fragment(self._report(whole=False))

    @abstractmethod
    def _measured(self) -> pd.DataFrame:
        """The table, without the leads and a sweep's parameters."""

    @abstractmethod
    def _seconds(self) -> dict[str, dict[str, np.ndarray]]:
        """By section, decode first, and then by contender: each round's time."""

    @abstractmethod
    def _facts(self) -> tuple[setting.Fact, list[setting.Fact]]:
        """What was raced on, and its floor and roof."""

    @abstractmethod
    def _timed(self) -> dict[str, Any]:
        """Each section's race."""

    @abstractmethod
    def _table(self, rows: pd.DataFrame, title: str, whole: bool) -> Table:
        """Of one section, with few columns unless `whole`."""

    @abstractmethod
    def _work(self, section: str) -> str:
        """What one pass did."""

    @abstractmethod
    def _limit(self, row: Row) -> str:
        """What holds a kernel back in decode, if that is known."""

    @abstractmethod
    def _cautions(self) -> Iterator[Notice]: ...

    @abstractmethod
    def _plot(self) -> Plot: ...

    @abstractmethod
    def _provenance(self) -> Iterator[Block]: ...

    @abstractmethod
    def _samples(self) -> pd.DataFrame: ...

    @cached_property
    def _rows(self) -> pd.DataFrame:
        if self.record is None:
            return pd.DataFrame()
        leads = pd.DataFrame(
            self._leads(), columns=["section", "contender", "rival", *ratios.ratio_columns("lead", None)]
        )
        rows = self._measured().merge(leads, how="left", on=["section", "contender"])
        parameters = {candidate.label: candidate.parameters for candidate in self.candidates}
        swept = pd.DataFrame([parameters.get(label, {}) for label in rows["contender"]])
        clashes = {name: f"{name}_parameter" for name in swept if name in rows}
        return swept.rename(columns=clashes).join(rows)

    @property
    def _by_label(self) -> dict[str, Candidate]:
        return {candidate.label: candidate for candidate in self.candidates}

    @property
    def _guests(self) -> Collection[str]:
        """The user's builds of ggml."""
        return ()

    @property
    def _is_sweep(self) -> bool:
        return bool(self.candidates[0].parameters)

    def _leads(self) -> Iterator[dict[str, Any]]:
        for section, seconds in self._seconds().items():
            ours = [label for label in seconds if label != GGML]
            shipped = [label for label in ours if label not in self._by_label and label not in self._guests]
            rival = min(shipped, key=lambda label: np.median(seconds[label]), default=None)
            for label in ours:
                lead = paired_ratio(seconds[rival], seconds[label]) if rival and label != rival else None
                row = {"section": section, "contender": label, "rival": rival}
                yield row | ratios.ratio_columns("lead", lead)

    def _own_rows(self, section: str) -> list[Row]:
        """The fastest first."""
        rows = self._rows
        own = rows[(rows["section"] == section) & rows["contender"].isin(list(self._by_label))]
        return own.sort_values("ms").to_dict("records")

    @property
    def _title(self) -> str:
        what = counted(len(self.candidates), "variant") if self._is_sweep else ", ".join(self._by_label)
        return f"{kind_of(self.candidates[0].kernel)}: {what}"

    def _report(self, with_plot: bool = True, whole: bool = True) -> Document:
        """Without `whole`, the tables are folded away and the provenance is left out, for a notebook."""
        blocks = list(self._opening())
        if self.record:
            caption = "Decode. Longer is better, and ratios are against ggml."
            blocks += [Picture(self._plot().svg(), caption)] if with_plot else []
            body = [*self._sections(), *(self._provenance() if whole else ())]
            blocks += [document.contents_of(body), *body] if whole else [Folded("Every kernel", body)]
        return Document(self._title, blocks)

    def _sections(self) -> Iterator[Block]:
        for section, own in self._rows.groupby("section", sort=False):
            yield Heading(str(section).capitalize())
            yield Paragraph(
                f"{self._work(str(section))}, in {counted(own['rounds'].iloc[0], 'paired round')}."
            )
            yield self._table(own.sort_values("ms"), "Kernel", whole=True)
        terms = {"share_of_floor": method.FLOOR_TERM, "share_of_roof": method.ROOF_TERM}
        if used := [terms[name] for name in self._rows.dropna(axis="columns", how="all") if name in terms]:
            yield Paragraph(" ".join(used))

    def _opening(self) -> Iterator[Block]:
        yield from invalidity(self.record.invalid_reasons) if self.record else ()
        for candidate in (candidate for candidate in self.candidates if not candidate.check.passed):
            others = len(candidate.check.failures) - 1
            text = f"{_problem(candidate)}." + f" It has {counted(others, 'more failure')}." * bool(others)
            yield Notice(f"{candidate.label} fails its check, and gets no speed.", text, severe=True)
        if not self.record:
            return
        leaders, races = self._own_rows(DECODE)[:_LEADERS], self._timed()
        shown = {section: self._leading_rows(section, leaders) for section in races}
        yield Facts([*self._setting(shown), *map(self._passes, leaders[: 1 if self._is_sweep else None])])
        titles = {
            name: "Decode" if name == DECODE else f"Prefill of {race.tokens}" for name, race in races.items()
        }
        yield Columns([self._table(rows, titles[section], whole=False) for section, rows in shown.items()])
        if not self.record.invalid_reasons:
            yield Paragraph(" ".join(filter(None, self._conclusion(leaders[0]))), lead=True)
        yield from self._cautions()

    def _leading_rows(self, section: str, leaders: list[Row]) -> pd.DataFrame:
        rows = self._rows[self._rows["section"] == section]
        names = [*(row["contender"] for row in leaders), *rows["rival"].dropna(), GGML, *self._guests]
        return rows[rows["contender"].isin(names)].sort_values("ms")

    def _setting(self, shown: dict[str, pd.DataFrame]) -> list[setting.Fact]:
        record, races, seconds = self.record, self._timed(), self._seconds()
        asked = [
            (precision, paired_ratio(seconds[section][a], seconds[section][b]))
            for section, rows in shown.items()
            if (precision := races[section].precision)
            for a, b in combinations([name for name in rows["contender"] if name in seconds[section]], 2)
        ]
        cpu, build = setting.machine_facts(record.machine, record.software, [races[DECODE].threads])
        run = setting.run_fact(record.invalid_reasons, [race.conditions for race in races.values()], asked)
        subject, limits = self._facts()
        return [cpu, subject, build, run, *limits]

    def _passes(self, row: Row) -> setting.Fact:
        check, exact = self._by_label[row["contender"]].check, tables.exact_text(row)
        bits = f", and has ggml's bits on {exact} outputs" if exact else ""
        return (
            "Check",
            f"{named_with_code(check.kernel, row['contender'])} passes {counted(check.cases, 'case')}{bits}",
        )

    def _conclusion(self, best: Row) -> Iterator[str]:
        name, seconds = best["contender"], self._seconds()[DECODE]
        if pd.notna(best["lead"]):
            verdict = self.ratio(name, best["rival"]).verdict
            how = f"is {verdict} than" if verdict in ("faster", "slower") else "cannot be told from"
            yield f"In decode, {name} {how} {best['rival']}, the best shipped kernel."
        for guest in (guest for guest in self._guests if {name, guest} <= seconds.keys()):
            yield f"Against {guest}: {ratios.in_words(self.ratio(name, guest))}."
        if others := [row["contender"] for row in self._own_rows(DECODE)[1:] if row["contender"] in seconds]:
            level = [other for other in others if self.ratio(name, other).verdict != "faster"]
            ties = counted(len(level), "other") if len(level) > _LEADERS else "; ".join(level)
            outcome = f"but cannot be told from {ties}" if level else "and is clear of the others"
            yield f"{name} has the shortest median of the {len(others) + 1} entered, {outcome}."
        yield self._limit(best)
        if others and self._is_sweep:
            yield "The best of many is partly the luckiest: race it again before quoting its speed."


def rival_headers(rows: pd.DataFrame) -> Headers:
    return tables.against(lead=next(iter(rows["rival"].dropna()), ""), speedup=GGML)


def _problem(candidate: Candidate) -> str:
    return " ".join(candidate.check.failures[0].split())[:_FAILURE_LENGTH]
