"""llama-quantize's named mixtures of tensor types, and what to call a file."""

import re
from collections import Counter
from math import prod

from gguf.constants import LlamaFileType

from bankml.errors import BankmlError
from bankml.gguf.authorship import is_ours
from bankml.gguf.formats import FILE_TYPES, Format, format_named, is_model_format, model_format_named
from bankml.gguf.quants import can_dequantise
from bankml.gguf.reader import ModelFile, Tensor
from bankml_kernels.formats.registry import RECORDS

RECIPE_KEY = "bankml.mixture"  # names a file whose types follow a recipe, which `general.file_type` cannot
MIXED = "mix"
_SUFFIX = "_MIX"  # a tensor type's name means that type throughout, so the mixture of that name needs another
_PROJECTION = re.compile(
    r"(per_layer_)?token_embd|output|attn_(q|k|v|qkv|output|gate|qkv_gate)|inp_gate"
    r"|ffn_(gate|up|gate_up|down)(_exps|_shexp)?|(in_|out_|eh_|per_layer_model_)?proj"
    r"|ssm_(out|alpha|beta|beta_alpha)"
)
_NAMES = {int(kind): name.removeprefix("MOSTLY_") for name, kind in LlamaFileType.__members__.items()}
_NAMES |= {FILE_TYPES["Q2_0"]: "Q2_0"}
_NOT_MIXTURES = "ALL_F32", "F16", "BF16", "NVFP4", "GUESSED"
# `general.file_type` of each.
MIXTURES = {
    name + _SUFFIX * (name in RECORDS): kind for kind, name in _NAMES.items() if name not in _NOT_MIXTURES
}


def target_named(name: str | Format) -> Format | str:
    """What a whole model can be written as: a format, or the name of one of MIXTURES."""
    if is_mixture(name):
        return str(name).upper()
    try:
        return model_format_named(name)
    except BankmlError as error:
        raise BankmlError(f"{error}; or of llama-quantize's mixtures, {', '.join(MIXTURES)}") from None


def is_mixture(name: object) -> bool:
    return isinstance(name, str) and name.upper() in MIXTURES and not is_model_format(name)


def is_matrix(tensor: Tensor) -> bool:
    """Routers, convolutions and the like stay as they are; llama.cpp's converter marks most by F32."""
    *_, kind, suffix = f".{tensor.name}".split(".")
    if len(tensor.shape) < 2 or suffix != "weight" or not all(tensor.shape):
        return False
    if _PROJECTION.fullmatch(kind):
        return True
    special = any(word in kind for word in ("norm", "conv", "gate_inp", "pos", "token_types"))
    return not special and tensor.format != format_named("F32") and can_dequantise(tensor.format.name)


def mixture_of(file: ModelFile) -> str | None:
    """Its name, or None if all matrices have one type. Q3_K_M need not hold mostly Q3_K, or any."""
    if len(weights := _weights_by_format(file)) < 2:
        return None
    ours, kind = is_ours(list(file.metadata)), file.metadata.get("general.file_type")
    if ours and isinstance(recipe := file.metadata.get(RECIPE_KEY), str):
        return recipe
    name = _NAMES.get(kind) if isinstance(kind, int) else None
    if name is None or name in _NOT_MIXTURES:
        return f"{max(weights, key=weights.__getitem__).name} {MIXED}"
    # One K type throughout, with stand-ins, is stamped as the small mixture of it.
    return name.replace("_K_S", "_K") if ours else name


def name_of(file: ModelFile) -> str:
    """Its mixture, or else the one type of its matrices."""
    return mixture_of(file) or str(next(iter(_weights_by_format(file)), "F32"))


def _weights_by_format(file: ModelFile) -> Counter[Format]:
    weights = Counter[Format]()
    for tensor in filter(is_matrix, file.tensors.values()):
        weights[tensor.format] += prod(tensor.shape)
    return weights


def bits_per_weight(file: ModelFile) -> float:
    """Over all tensors, as llama-quantize counts."""
    tensors = file.tensors.values()
    return 8 * sum(tensor.nbytes for tensor in tensors) / max(1, sum(prod(t.shape) for t in tensors))
