"""The vocabularies and templates in the pinned llama.cpp's source, which CI unpacks to build ggml."""

from support.builds import pinned_folder

GEMMA4, HARMONY, QWEN35, LFM2_MOE = (
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "Qwen3.5-4B",
    "LFM2.5-8B-A1B",
)


def pinned_models():
    return pinned_folder().parent / "vendor/llama.cpp/models"


def pinned_template(name):
    return (pinned_models() / f"templates/{name}.jinja").read_text(encoding="utf-8")
