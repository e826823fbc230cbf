"""A workbench for low-bit LLM inference on CPUs."""

from bankml import hooks
from bankml.lazy import exports
from bankml.version import __version__ as __version__

# Imported on first use, so that `import bankml` loads neither Numba, pandas nor matplotlib.
_HOMES = {
    "BankmlError": "bankml.errors",
    "Engine": "bankml.engine",
    "load": "bankml.engine",
    "Plan": "bankml.model.plan",
    "OpKernel": "bankml_kernels.ops",
    "Kernel": "bankml_kernels.matmul.kernel",
    "check": "bankml.bench.checking",
    "kernel": "bankml.conformance.decorators",
    "op": "bankml.conformance.decorators",
    "define_format": "bankml.conformance.user_formats",
    "race": "bankml.lab.racing",
    "ladder": "bankml.matmul.catalogue",
    "Linear": "bankml.matmul.linear",
    "quality": "bankml.report.quality",
    "Quality": "bankml.report.quality",
    "convert": "bankml.hub.writing",
    "Imatrix": "bankml.gguf.importance",
    "imatrix": "bankml.quantising.activations",
    "capture": "bankml.quantising.activations",
    "sensitivity": "bankml.report.sensitivity",
    "Sensitivity": "bankml.report.sensitivity",
    "mix": "bankml.report.mix",
    "Mix": "bankml.report.mix",
    "evidence": "bankml.report.evidence",
    "Evidence": "bankml.report.evidence",
    "Run": "bankml.report.run",
    "benchmark": "bankml.report.run",
    "ab": "bankml.report.ab.result",
    "AbRun": "bankml.report.ab.result",
    "diverge": "bankml.gate.divergence",
    "GateResult": "bankml.gate.result",
    "run_gate": "bankml.gate.runner",
    "History": "bankml.history.archive",
    "compare": "bankml.history.comparison",
    "serve": "bankml.server",
    "pull": "bankml.hub.importing",
    "verify_receipt": "bankml.engine.receipt",
    "Tokenizer": "bankml.text.tokenizer",
}

hooks.engine_html.register("bankml.lab.displays:engine_html")
hooks.kernel_html.register("bankml.lab.displays:kernel_html")
hooks.gpu_rungs.register("bankml.gpu.rungs:rungs")
hooks.gpu_rung_named.register("bankml.gpu.rungs:named")
hooks.ggml_quantise.register("bankml.reference.ggml:quantise")
hooks.llama_miniature.register("bankml.reference.llama_quantize:miniature")
hooks.persona_row.register("bankml.persona.gate_rows:row_named")

__all__, __getattr__, __dir__ = exports(__name__, _HOMES)
