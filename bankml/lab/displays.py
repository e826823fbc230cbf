"""How a notebook shows a kernel and an engine. Neither compiles or runs anything."""

from typing import TYPE_CHECKING

from bankml.conformance.result import kind_of, named_with_code
from bankml.gpu.rungs import GpuKernel
from bankml.matmul.experts import ExpertLinear
from bankml.matmul.linear import Linear
from bankml.model.binding import users_kernels
from bankml.report.document import Block, Document, Notice, Paragraph, Table, to_html_fragment
from bankml.report.wording import counted, size
from bankml_kernels.matmul.kernel import GENERIC_ORDER, GGML_ORDER, Kernel
from bankml_kernels.ops import OpKernel

if TYPE_CHECKING:
    from bankml.engine import Engine

_ORDERS = {GGML_ORDER: "ggml's, so it has ggml's bits", GENERIC_ORDER: "that of ggml's portable loop"}


def fault_notices(engine: "Engine") -> list[Notice]:
    return [
        Notice(f"{name} gives wrong answers, so it gets no speed.", f"{failure}.", severe=True)
        for name, failure in engine.model.faults.items()
    ]


def kernel_html(kernel: Kernel | OpKernel) -> str:
    if isinstance(kernel, OpKernel):
        rows = [("Threads", "its own plan divides the work" if kernel.plan else "each is given a slice")]
    else:
        rows = [
            ("Rows in a tile", str(kernel.tile_rows)),
            ("Activations", kernel.activations.name),
            ("Prompts", "its own matmul" if kernel.matmul else "a token at a time"),
        ]
    rows += [
        ("Float order", _ORDERS.get(kernel.order, kernel.order)),
        ("Needs", ", ".join(sorted(kernel.features)) or "declares no CPU feature"),
    ]
    if isinstance(kernel, GpuKernel):
        share = "measured for each shape" if kernel.share is None else f"{kernel.share:.0%}"
        rows += ("GPU", f"{kernel.device.name} ({kernel.device.kind})"), ("Its share of the rows", share)
    title = f"{kind_of(kernel)} kernel {named_with_code(kernel)}"
    return to_html_fragment(Document(title, [Table(("Property", "Value"), rows, (False, False))]))


def _held_bytes(layer: Linear) -> int:
    return layer.weights.nbytes if isinstance(layer, ExpertLinear) else layer.nbytes


def engine_html(engine: "Engine") -> str:
    model, sites = engine.model, {}  # type: ignore[var-annotated]
    for site, kernel in model.kernels.items():
        sites.setdefault((site.kind, kernel), []).append(site)
    rows = [
        (
            kind,
            named_with_code(kernel),
            f"{len(own):,}",
            size(sum(_held_bytes(model.layers[site]) for site in own)) if own[0].is_matmul else "",
            _ORDERS.get(kernel.order, kernel.order),
        )
        for (kind, kernel), own in sorted(sites.items(), key=lambda item: not item[1][0].is_matmul)
    ]
    blocks: list[Block] = [
        *fault_notices(engine),
        Paragraph(
            f"{counted(engine.threads, 'thread')} for decoding and {engine.prefill_threads} for prompts, "
            f"with a context of {counted(engine.context, 'token')}."
        ),
        Table(
            ("Format or op", "Kernel", "Sites", "Packed weights", "Float order"),
            rows,
            (False, False, True, True, False),
        ),
    ]
    for kernel in (kernel for _, kernel in sites if isinstance(kernel, GpuKernel)):
        layers = [layer for layer in model.layers.values() if layer.kernel == kernel]
        share = sum(layer.gpu_share * layer.nbytes for layer in layers) / sum(
            layer.nbytes for layer in layers
        )
        where = f"{kernel.device.name} ({kernel.device.kind})"
        blocks.append(Paragraph(f"{kernel.name} has {share:.0%} of the {kernel.format} weights on {where}."))
    blocks += [
        Notice(
            f"{kernel.name} has been edited since.",
            "This engine keeps the code that it was made with. Give the kernel to with_kernels again.",
        )
        for kernel in users_kernels(model.kernels)
        if kernel.is_outdated
    ]
    return to_html_fragment(Document(engine.name, blocks))
