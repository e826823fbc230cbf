import pytest

from bankml.gguf import resolve_source


@pytest.fixture(scope="session")
def smollm2():
    """`smollm2(format)` is the path of the real model, converted once and kept in bankml's cache."""
    return lambda format="Q8_0": resolve_source(
        f"HuggingFaceTB/SmolLM2-135M-Instruct:{format}", progress=False
    )
