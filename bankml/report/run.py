"""`bankml.benchmark` and the Run that it returns."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bankml import outputs
from bankml.bench.guests import BuildChoice
from bankml.bench.kernel_sets import KernelChoice
from bankml.bench.measure import Source, measure
from bankml.bench.options import options_of
from bankml.bench.peers import PeerSpec
from bankml.bench.progress import Listener
from bankml.bench.records import RunRecord, read_record, to_json
from bankml.bench.statistics import Ratio
from bankml.errors import BankmlError
from bankml.files import file_or_inside
from bankml.model.plan import Plan
from bankml.model.plan import to_json as plan_json
from bankml.outputs import Kind, json_kind
from bankml.report import headline, ratios, sections
from bankml.report.canvas import Plot
from bankml.report.document import printable, to_html_fragment
from bankml.report.export import ReportFiles
from bankml.report.frames import to_csv
from bankml.report.kinds import RUN_TABLE
from bankml.report.plain import to_text
from bankml.report.sections import PLOTS, TABLES
from bankml.report.timeline import TRACE, TRACE_FILE, trace_json
from bankml.report.wording import subject

RECORD_FILE, PLAN_FILE = "run.json", "plan.json"
FILES = ReportFiles(
    "report",
    "bankml benchmark: ",
    {
        RECORD_FILE: json_kind("run", "version", "model", "machine", "software", "races"),
        PLAN_FILE: Kind("report's plan", lambda path: _is_plan_of(path.with_name(RECORD_FILE), path)),
        TRACE_FILE: TRACE,
        **{f"{name}.csv": RUN_TABLE for name in TABLES},
    },
)


@dataclass(frozen=True, repr=False)
class Run:
    """A finished benchmark. Every table and plot is derived from `record`, which run.json stores."""

    record: RunRecord

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        """From a run.json, or the folder that holds one."""
        return cls(read_record(file_or_inside(path, RECORD_FILE)))

    @property
    def verdict(self) -> str:
        """The report's first screen, as text."""
        return to_text(headline.blocks(self.record))

    @property
    def invalid_reasons(self) -> tuple[str, ...]:
        return self.record.invalid_reasons

    @property
    def end_to_end(self) -> pd.DataFrame:
        """The whole model's prefill and decode in tokens a second, against llama.cpp and any peers."""
        return self.table("end_to_end")

    @property
    def token(self) -> pd.DataFrame:
        """A whole token's time by part, for each contender, thread count and depth."""
        return self.table("token")

    @property
    def depth(self) -> pd.DataFrame:
        """Decoding at each depth, against llama.cpp."""
        return self.table("depth")

    @property
    def ab(self) -> pd.DataFrame:
        """The matmuls of decode and prefill for each contender and thread count, against ggml."""
        return self.table("ab")

    @property
    def floor(self) -> pd.DataFrame:
        """What memory delivers at each thread count, and the shortest token that this allows."""
        return self.table("floor")

    @property
    def budget(self) -> pd.DataFrame:
        """One token's matmul time by kind of tensor, for each contender and thread count."""
        return self.table("budget")

    @property
    def ladder(self) -> pd.DataFrame:
        """Every kernel for the model's main format."""
        return self.table("ladder")

    @property
    def plans(self) -> dict[str, Plan]:
        """Of each contender that ran the whole model."""
        return dict(self.record.plans)

    def ratio(
        self,
        a: str,
        b: str,
        section: str | None = None,
        *,
        threads: int | None = None,
        depth: int | None = None,
    ) -> Ratio:
        """The speed of contender `a` over `b`, paired by round: its `median`, and a 95% `low` and `high`.

        "decode", the default, and "prefill" are the first screen's. By default it is on the most threads, and
        at the depth that is least favourable to `a`. The manual lists the other sections.
        """
        return ratios.of_run(self.record, a, b, section, threads, depth)

    def table(self, name: str) -> pd.DataFrame:
        if name not in TABLES:
            raise BankmlError(f"there is no table {name!r}; the tables are {', '.join(TABLES)}")
        return TABLES[name](self.record)

    def plot(self, name: str | None = None) -> Plot:
        """By default, the first that this run has figures for."""
        if name is None:
            return next(filter(None, (sections.draw(self.record, name) for name in PLOTS)))
        if name not in PLOTS:
            raise BankmlError(f"there is no plot {name!r}; the plots are {', '.join(PLOTS)}")
        if (plot := sections.draw(self.record, name)) is None:
            raise BankmlError(f"this run measured nothing for the {name} plot")
        return plot

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Writes run.json, report.html, report.md, the first plan and CSV tables; returns the page's path."""
        return export_run(self, Path(folder).expanduser(), to_json(self.record))

    def __repr__(self) -> str:
        return f"<Run of {printable(subject(self.record))}>"

    def _repr_html_(self) -> str:
        return to_html_fragment(sections.summary(self.record))


def benchmark(
    source: Source,
    threads: int | Sequence[int] | None = None,
    quick: bool = False,
    kernels: KernelChoice | Sequence[KernelChoice] | None = None,
    progress: bool | Listener = True,
    *,
    only: str | Sequence[str] | None = None,
    prompt: int | None = None,
    decode: int | None = None,
    depth: int | Sequence[int] | None = None,
    rounds: int | None = None,
    precision: float | str | None = None,
    seconds: float | None = None,
    peers: PeerSpec | Sequence[PeerSpec] = (),
    ggml: BuildChoice = None,
    kv: str | None = None,
) -> Run:
    """Times a model against the memory floor, llama.cpp and ggml.

    `source` is a GGUF path, a Hugging Face folder or repository, "synthetic:NAME:FORMAT", or an Engine,
    which is measured with its own kernels and threads.

    `only` picks from the sections "end-to-end", "token", "depth", "matmuls" and "ladder".
    `kernels` are the contenders: sets, rungs' names, kernels, "mine.py:NAME" or Engines on the same file.
    `prompt` and `decode` are the end-to-end lengths. `depth` is where the token's budget is taken and the
    sweep ends; several depths are used as they are. `rounds` fixes the number of rounds in every race.
    Otherwise a race stops once every ratio is known to within `precision`, by default 1%, or after `seconds`.
    `peers` are llama-bench programs, each as a path or as "[NAME=]PATH [ARGUMENTS]".
    `ggml` adds builds to the races of matmuls, each as "NAME=FOLDER", or as a dict from names to folders.
    `kv` is the type of every contender's KV cache, llama.cpp's and peers' too: F16, Q8_0 or Q4_0.
    `progress` may be a function of (stage, share done). It is called between rounds, and cancels by raising.
    """
    options = options_of(only, quick, prompt, decode, depth, rounds, precision, seconds, kv)
    return Run(measure(source, threads, kernels, options, peers, progress, ggml=ggml))


def export_run(run: Run, folder: Path, record_json: bytes, kept: Collection[str] = ()) -> Path:
    """A run.json that holds this very run stays as it is, with any fields that this bankml does not know."""
    record = run.record
    files = FILES.outputs(folder, [*kept, *[RECORD_FILE] * _holds(folder / RECORD_FILE, record)])
    outputs.check(files.values())
    plan = next(iter(run.plans.values()), None)
    if plan is None and PLAN_FILE in files:
        outputs.remove([files[PLAN_FILE]])  # an earlier run's
    # First: the rest can be made again from the record.
    records = {RECORD_FILE: record_json} | ({PLAN_FILE: plan_json(plan)} if plan else {})
    outputs.write({files[name]: content for name, content in records.items() if name in files})
    if trace := trace_json(record):
        outputs.write({files[TRACE_FILE]: trace})
    else:
        outputs.remove([files[TRACE_FILE]])
    document, model = sections.full(record), record.model
    frames = {name: run.table(name).assign(model=model.name, synthetic=model.synthetic) for name in TABLES}
    # An empty table is written too, so that none is left over from an earlier run.
    return FILES.write(folder, document, {f"{name}.csv": to_csv(frame) for name, frame in frames.items()})


def _holds(path: Path, record: RunRecord) -> bool:
    try:
        return path.is_file() and read_record(path) == record
    except (BankmlError, OSError):
        return False


def _is_plan_of(record: Path, plan: Path) -> bool:
    """A plan that was saved by itself, or edited, is the user's."""
    return record.is_file() and Plan.load(plan) in dict(read_record(record).plans).values()
