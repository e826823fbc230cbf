"""Short names for `bankml pull`."""

from typing import NamedTuple


class Listed(NamedTuple):
    source: str
    has_been_run: bool = False  # with its real weights, by this project


CATALOGUE = {
    "smollm2-135m": Listed("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", has_been_run=True),
    "smollm2-360m": Listed("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"),
    "smollm2-1.7b": Listed("HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"),
    **{f"bonsai-{size}b": Listed(f"prism-ml/Bonsai-{size}B-gguf:Q1_0") for size in (1.7, 4, 8)},
    **{
        f"ternary-bonsai-{size}b": Listed(f"prism-ml/Ternary-Bonsai-{size}B-gguf:g64") for size in (1.7, 4, 8)
    },
    "lfm2.5-2.6b": Listed("LiquidAI/LFM2.5-2.6B:Q4_0"),
}
