"""Q4_K_M names no tensor type. It is llama.cpp's recipe for choosing one for each matrix."""

from bankml.architectures.config import Config
from bankml.gguf.formats import Format, format_named

Q4_K_M, Q4_K_M_FILE_TYPE = "Q4_K_M", 15
_FOR_ODD_WIDTHS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def q4_k_m_format(tensor: str, cols: int, config: Config) -> Format:
    """As `llama-quantize` chooses for a dense Llama or Qwen below 70B."""
    *place, kind, _ = tensor.split(".")
    if kind in ("attn_v", "ffn_down"):
        layer, eighth = int(place[1]), config.layers // 8
        delicate = not eighth <= layer < 7 * config.layers // 8 or (layer - eighth) % 3 == 2
    else:
        delicate = kind == ("token_embd" if config.tied else "output")
    format = format_named("Q6_K" if delicate else "Q4_K")
    return format if format.fits(cols) else format_named(_FOR_ODD_WIDTHS[format.name])
