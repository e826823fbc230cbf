"""Which tensor type each matrix gets. Q4_K_M names none: it is llama.cpp's recipe for choosing."""

from collections.abc import Iterable

from bankml.architectures.config import Config
from bankml.errors import BankmlError
from bankml.gguf.formats import FILE_TYPES, Format, format_named

Q4_K_M, Q4_K_M_FILE_TYPE = "Q4_K_M", 15
# llama-quantize's stand-ins for its types of 256 weights a block.
_FOR_ODD_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FOR_ODD_WIDTHS |= dict.fromkeys(["Q2_K", "Q3_K", "TQ1_0", "TQ2_0"], "Q4_0")
_FOR_ODD_WIDTHS |= dict.fromkeys(
    ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"], "IQ4_NL"
)


def fitting(target: Format, cols: int) -> Format:
    """`target` if it fits, or llama-quantize's stand-in, or else the narrowest of FILE_TYPES that is no
    narrower. F16 fits any width."""
    stand_ins = [_FOR_ODD_WIDTHS[target.name]] if target.name in _FOR_ODD_WIDTHS else []
    wider = [name for name in FILE_TYPES if format_named(name).bits_per_weight >= target.bits_per_weight]
    choices = [target, *map(format_named, [*stand_ins, *wider, "F16"])]
    return next(format for format in choices if format.fits(cols))


def require_a_fit(target: Format, widths: Iterable[int], which: str = "of this model") -> None:
    """A model with no matrix in the format would be timed and scored under a false name."""
    if (found := sorted(set(widths))) and not any(map(target.fits, found)):
        raise BankmlError(
            f"no matrix {which} can be {target.name}: its blocks hold {target.block_weights} weights, "
            f"and the rows hold {' or '.join(map(str, found))}"
        )


def q4_k_m_format(tensor: str, cols: int, config: Config) -> Format:
    """As `llama-quantize` chooses for a dense Llama or Qwen below 70B."""
    *place, kind, _ = tensor.split(".")
    if kind.startswith(("attn_v", "ffn_down")):
        layer, eighth = int(place[1]), config.layers // 8
        delicate = not eighth <= layer < 7 * config.layers // 8 or (layer - eighth) % 3 == 2
    else:
        delicate = kind == ("token_embd" if config.tied else "output")
    return fitting(format_named("Q6_K" if delicate else "Q4_K"), cols)
