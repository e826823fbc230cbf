"""The workbench panel."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import ipywidgets as widgets

from bankml.bench.kernel_sets import CUSTOM, resolve_sets, unused_label
from bankml.bench.measure import measure
from bankml.bench.options import options_of
from bankml.bench.records import OURS, TOKEN, RunRecord
from bankml.conformance.result import named_with_code
from bankml.engine import Engine, load
from bankml.hub.synthetic import CONFIGS
from bankml.lab.background import Background, Checkpoint, as_warning
from bankml.lab.displays import fault_notices
from bankml.lab.picker import CONTROL, Panel, Picker
from bankml.matmul.threads import resolve_threads
from bankml.model.choice import resolve_at
from bankml.report import gpu, ratios, sections
from bankml.report.cautions import cautions, invalidity
from bankml.report.depth import draw_deepest
from bankml.report.document import Block, Columns, Document, Folded, Paragraph, Picture, to_html_fragment
from bankml.report.run import Run
from bankml.report.wording import subject

_DECODED_TOKENS = 4  # the most that a measurement adds to its depth
_SUGGESTED_MODELS = (
    *(f"HuggingFaceTB/SmolLM2-135M-Instruct:{format}" for format in ("Q4_0", "Q8_0")),
    *(f"synthetic:{name}:{format}" for name in CONFIGS if "tiny" not in name for format in ("Q1_0", "Q2_0")),
)


class Workbench(Panel):
    """Measures again whenever a control changes. `run` is the latest Run, and `engine` what it measured.

    The menus also offer the kernels in `namespace`, which by default is the notebook's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Engine,
        *,
        threads: int | None = None,
        depth: int = 128,
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._loaded = self.engine = model if isinstance(model, Engine) else load(model)
        # A saved notebook holds this text, so it is what the user typed, and not a path in their cache.
        self._source = model.source if isinstance(model, Engine) else os.fspath(model)
        self._given = {self._source: model} if isinstance(model, Engine) else {}
        self.run: Run | None = None
        self._outcome = ""  # the status under which a result was shown
        self._adjusting = False

        threads = self.engine.threads if threads is None else resolve_threads(threads)
        self._model = widgets.Combobox(
            value=self._source,
            options=list(dict.fromkeys([self._source, *_SUGGESTED_MODELS])),
            description="model",
            continuous_update=False,
            **CONTROL | {"layout": {"width": "calc(45em + 4px)"}},
        )
        most = max(threads, os.cpu_count() or 1)
        self._threads = widgets.BoundedIntText(threads, min=1, max=most, description="threads", **CONTROL)
        self._depth = widgets.BoundedIntText(
            depth, max=self._deepest(), step=128, description="depth", **CONTROL
        )
        self._background = Background("Cancel")
        self._picker = Picker(namespace, self.measure, self._mark_edits)
        self._picker.show(self.engine)
        self._background.say("Press Measure, or change a control.")
        self._bar, self._stale, self._result = widgets.FloatProgress(max=1), widgets.HTML(), widgets.HTML()
        button = widgets.Button(description="Measure", button_style="primary")
        button.on_click(lambda _: self.measure())
        for control in self._model, self._threads, self._depth:
            control.observe(lambda _: None if self._adjusting else self.measure(), "value")
        self.children = (
            widgets.Box([self._model, self._threads, self._depth], layout={"flex_flow": "row wrap"}),
            self._picker,
            widgets.HBox([button, self._background.cancel_button, self._bar, self._background.status]),
            self._background.error,
            self._stale,
            self._result,
        )

    def measure(self) -> None:
        """Returns at once. A measurement that is under way is cancelled first."""
        self._background.start(self._measure)

    def _measure(self, checkpoint: Checkpoint) -> None:
        def follow(stage: str, share: float) -> None:
            checkpoint()
            self._bar.value = share
            self._background.say(stage)

        # The last figures go now: they must never stand under controls that they were not measured with.
        self.run, self._outcome, self._stale.value, self._result.value = None, "", "", ""
        if (source := self._model.value.strip()) != self._source:
            follow("Loading the model", 0)
            self._loaded, self._source = self._given.get(source) or load(source), source
            self._picker.show(self._loaded)
            self._adjusting = True
            self._depth.max = self._deepest()
            self._adjusting = False
        follow("Preparing the kernels", 0)
        engine = self._picker.applied_to(self._loaded)
        if faults := fault_notices(engine):
            self._show(Document(engine.name, faults), "Failed its check.")
            return
        # An engine that is wrong as loaded has no speed for the mended one to be compared with.
        faults = fault_notices(self._loaded)
        others = [] if engine is self._loaded or faults else [self._loaded]
        labels: list[str] = []
        for each in engine, *others:
            labels.append(unused_label(_label(each, others[0] if others else engine), labels))
        options = options_of(("token", "depth"), quick=True, depth=(0, self._depth.value))
        record = measure(engine, self._threads.value, others or None, options, (), follow, labels)
        blocks = [*faults, *_blocks(record, _changes(engine, self._loaded))]
        checkpoint()
        self.engine, self.run = engine, Run(record)
        self._show(Document(subject(record), blocks), "Done")

    def _show(self, result: Document, outcome: str) -> None:
        self._result.value, self._outcome = to_html_fragment(result), outcome
        self._mark_edits()  # a cell may have run meanwhile

    def _mark_edits(self) -> None:
        if outcome := self._outcome:
            edited, remedy = self._picker.edited(), "Press Measure"
            if not edited:
                edited = self._picker.left_behind()
                remedy = "The engine keeps its code, so pick it in the menu"
            text = f"What is below is from before the edit to {' and '.join(edited)}. {remedy}."
            self._stale.value = as_warning(text) if edited else ""
            self._background.say("Stale" if edited else outcome)

    def _deepest(self) -> int:
        return max(0, self._loaded.context - _DECODED_TOKENS)


def _label(engine: Engine, baseline: Engine) -> str:
    """Its set of kernels, or else what sets it apart from the baseline, or from fast."""
    (named,) = resolve_sets(engine, list(dict.fromkeys(site.kind for site in engine.model.layers)))
    if named.label != CUSTOM:
        return named.label
    kernels = engine.model.kernels
    sites = [site for site in kernels if kernels[site] != baseline.model.kernels[site]]
    sites = sites or [site for site in kernels if kernels[site] != resolve_at(site, "fast")]
    return ", ".join(dict.fromkeys(f"{site.kind} {kernels[site].name}" for site in sites)) or CUSTOM


def _changes(engine: Engine, loaded: Engine) -> list[str]:
    before, after = loaded.model.kernels, engine.model.kernels
    changed = (
        f"{site.kind} on {named_with_code(kernel)} instead of {named_with_code(before[site])}"
        for site, kernel in after.items()
        if kernel != before[site]
    )
    return list(dict.fromkeys(changed))


def _blocks(record: RunRecord, changes: list[str]) -> Iterator[Block]:
    notices = list(cautions(record))
    yield from (*invalidity(record.invalid_reasons), *(notice for notice in notices if notice.severe))
    if not (races := record.section(TOKEN)):
        yield from (notice for notice in notices if not notice.severe)
        return
    race = races[-1]
    if len(sides := race.with_role(OURS)) > 1 and (ratio := ratios.between(record, race, *sides[:2])):
        cell = ratios.in_words(ratio, valid=not record.invalid_reasons)
        yield Paragraph(
            f"With {', '.join(changes) or 'the same kernels'}, the speed of a whole token at depth "
            f"{race.depth:,} against the model as loaded, which is {sides[1].label} below: {cell}.",
            lead=True,
        )
    decoding = (
        [Picture(plot.svg(), "Ratios are against llama.cpp.")] if (plot := draw_deepest(record)) else []
    )
    yield Columns([*decoding, *(picture for _, picture in sections.pictures(record, ["token"]))])
    yield from (notice for notice in notices if not notice.severe)
    yield Folded("The tables", [*sections.tabulated(record, "token", "depth"), *gpu.blocks(record)])
