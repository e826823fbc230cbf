"""The header keys, settings and checkpoint tensors that every mixture of experts has."""

from typing import Any

from bankml.architectures.blocks import Dense, Experts
from bankml.architectures.config import Config
from bankml.architectures.keys import Keys
from bankml.architectures.settings import Settings, size
from bankml.architectures.storage import EXPERT, Storage, kind_of

_MAX_EXPERTS = 1024  # llama.cpp's own limit


def read_experts(keys: Keys, gate: str = "swiglu", whole_width: int = 0) -> Experts:
    """Where the header gives no width, the experts that a token uses add up to `whole_width`."""
    count, used = keys.count("expert_count"), keys.count("expert_used_count")
    if used > count:
        raise keys.refusal("expert_used_count", f"is {used}, but there are only {count} experts")
    if keys.count("expert_group_count", 0, least=0) > 1:
        raise keys.refusal(
            "expert_group_count", "asks for groups of experts, which bankml does not implement"
        )
    hidden = keys.count("expert_feed_forward_length", whole_width // used or None)
    return Experts(count=count, used=used, each=Dense(hidden, gate))


def expert_keys(experts: Experts | None) -> dict[str, Any]:
    if experts is None:
        return {}
    return {
        "expert_count": experts.count,
        "expert_used_count": experts.used,
        "expert_feed_forward_length": experts.each.hidden,
    }


def checkpoint_experts(
    settings: Settings,
    gate: str = "swiglu",
    used: str = "num_experts_per_tok",
    hidden: str = "moe_intermediate_size",
) -> Experts:
    """`used` and `hidden` name settings. transformers has two names for the count."""
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    count = size(settings, key, limit=_MAX_EXPERTS)
    return Experts(
        count=count, used=size(settings, used, limit=count), each=Dense(size(settings, hidden), gate)
    )


def expert_storages(config: Config, tensor: str, usual: Storage) -> list[Storage]:
    """One by one, or stacked as transformers 5 holds them, with each one's gate above its up projection."""
    assert config.experts
    module, count, (rows, cols) = usual.name.partition(EXPERT)[0], config.experts.count, usual.shape
    if kind_of(tensor) == "ffn_down_exps":
        return [usual, Storage(f"{module}down_proj", (count, rows, cols))]
    start = 0 if kind_of(tensor) == "ffn_gate_exps" else rows
    return [usual, Storage(f"{module}gate_up_proj", (count, 2 * rows, cols), rows=lambda row: start + row)]
