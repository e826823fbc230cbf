"""The header keys that every mixture of experts has."""

from typing import Any

from bankml.architectures.blocks import Dense, Experts
from bankml.architectures.keys import Keys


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
