"""Refuses a record that cannot work, by its name and the cause. No kernel imports this."""

from collections.abc import Iterable
from itertools import combinations
from types import ModuleType

import numpy as np

from bankml_kernels.formats.record import SUPERBLOCK, Coded, Field, Record


def records_in(modules: Iterable[ModuleType]) -> dict[str, Record]:
    """By name, in the order of their type ids. A module may import another's."""
    homes: dict[Record, list[str]] = {}
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Record):
                homes.setdefault(value, []).append(f"{module.__name__.rpartition('.')[2]}.py")
    for pair in combinations(homes, 2):
        one, other = pair
        if one.name == other.name or one.type_id == other.type_id:
            both = " and ".join(f"{record.name} (in {', '.join(homes[record])})" for record in pair)
            shared = "name" if one.name == other.name else f"type id, {one.type_id}"
            raise ValueError(f"the format records {both} have the same {shared}; each needs its own")
    for record in homes:
        check_record(record)
    return {record.name: record for record in sorted(homes, key=lambda record: record.type_id)}


def check_record(record: Record) -> None:
    try:
        if record.name != record.name.upper():
            raise ValueError("its name must be in upper case, or no look-up finds it")
        if isinstance(record, Coded):
            _check_fields(record)
    except ValueError as error:
        raise ValueError(f"the format record {record.name} cannot work: {error}") from None


def _check_fields(record: Coded) -> None:
    fields = {name: field for name, field in vars(record).items() if isinstance(field, Field) and field.bits}
    used = {name: _bits_read(record, name, field) for name, field in fields.items()}
    for one, other in combinations(used, 2):
        if (shared := used[one] & used[other]).any():
            byte, bit = divmod(int(shared.argmax()), 8)
            raise ValueError(f"`{one}` and `{other}` overlap: both read bit {bit} of byte {byte}")
    kind, choices = ("levels", record.levels) if record.grid is None else ("grid rows", record.grid)
    if len(choices) != 1 << record.bits and not record.is_base_3:
        raise ValueError(f"{record.bits}-bit codes need {1 << record.bits} {kind}, not {len(choices)}")
    if not -128 <= min(record.levels) <= max(record.levels) <= 127:
        raise ValueError("its levels must be from -128 to 127, as kernels multiply int8")
    inputs = "Q8_0", "Q8_1", *["Q8_K"] * (record.block_weights % SUPERBLOCK == 0)
    if record.activations not in inputs:
        raise ValueError(f"for its block, `activations` is {' or '.join(inputs)}, not {record.activations!r}")
    if not (is_read := np.any([*used.values()], axis=0).reshape(-1, 8).any(axis=1)).all():
        raise ValueError(
            f"no field reads byte {is_read.argmin()}. Check `block_bytes`, and each field's span"
        )


def _bits_read(record: Coded, name: str, field: Field) -> np.ndarray:
    """bool (bits a block): those that the field depends on."""
    weights = record.block_weights
    if field.span < 1 or weights % field.span:
        raise ValueError(f"the span of `{name}`, {field.span}, does not divide a block's {weights} weights")
    count = record.count(field)
    sizes = f"with a span of {field.span}, `{name}` is {count} x {field.bits} bits"
    try:
        values = record.probed(field)
    except IndexError:
        raise ValueError(
            f"{sizes}, and reads past the block's {record.block_bytes} bytes. Check `block_bytes`, where "
            "the field starts, and its span: the weights that share one number, which `packed` takes to be 1"
        ) from None
    if int(values.max()) >> field.bits:
        raise ValueError(f"`{name}` reads numbers of more than its {field.bits} bits")
    used = np.asarray((values[:-1] != values[-1]).any(axis=1))
    # Base 3 shares bits between codes, and a grid's eighth sign may be the parity of seven.
    is_dense = name == "signs" or (name == "codes" and record.is_base_3)
    if used.sum() != count * field.bits and not is_dense:
        raise ValueError(
            f"{sizes}, but reads {used.sum()} of the block's. Check its start, span and function"
        )
    return used
