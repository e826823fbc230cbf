"""Checks that one file's tensors have known types and lie end to end inside it, as ggml demands."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from bankml.errors import BankmlError
from bankml.gguf.carried import lacks_functions
from bankml.gguf.formats import WITHDRAWN_TYPES, format_named
from bankml.gguf.header import Header, MalformedError, TensorEntry, TruncatedError, aligned

_Q2_0, _PQ2_0 = format_named("Q2_0"), format_named("PQ2_0")
_WITHDRAWN = "ggml has withdrawn; use the model's plain Q4_0 or IQ4_NL file"


def with_true_types(header: Header, file_bytes: int) -> Header:
    """Early ternary Bonsai files give PQ2_0 the type id of Q2_0. Only their tensors' sizes show it."""
    formats = {tensor.format for tensor in header.tensors}
    if _Q2_0 not in formats or None in formats:
        return header
    tensors = (replace(t, format=_PQ2_0) if t.format == _Q2_0 else t for t in header.tensors)
    early = replace(header, tensors=tuple(tensors))
    if any(_ragged_rows(early)):
        return header
    (misplaced, end), (misplaced_if_early, early_end) = _walk(header), _walk(early)
    # Where the offsets suit both layouts, only the file's size tells this from a cut.
    size_decides = end > file_bytes and file_bytes in (early_end, aligned(early_end, header.alignment))
    return early if not misplaced_if_early and (misplaced or size_decides) else header


def layout_faults(header: Header, file_bytes: int) -> list[BankmlError]:
    if faults := [*_unknown_types(header), *_ragged_rows(header)]:
        return faults
    misplaced, end = _walk(header)
    if misplaced:
        return [MalformedError(misplaced)]
    if end > file_bytes:
        return [
            TruncatedError(f"cut before the end of the tensor data: expected {end} bytes, found {file_bytes}")
        ]
    return []


def _unknown_types(header: Header) -> Iterator[BankmlError]:
    names = defaultdict(list)
    for tensor in header.tensors:
        if tensor.format is None:
            names[tensor.type_id].append(tensor.name)
    for type_id, (first, *others) in names.items():
        subject = f"tensor {first!r} and {len(others)} more have" if others else f"tensor {first!r} has"
        cause = _WITHDRAWN if type_id in WITHDRAWN_TYPES else "is unknown"
        yield MalformedError(f"{subject} type {type_id}, which {cause}")
    formats = dict.fromkeys(tensor.format for tensor in header.tensors)
    yield from map(MalformedError, filter(None, map(lacks_functions, formats)))


def _ragged_rows(header: Header) -> Iterator[BankmlError]:
    for tensor in header.tensors:
        if tensor.format and not tensor.format.fits(tensor.shape[-1]):
            yield MalformedError(
                f"tensor {tensor.name!r} has rows of {tensor.shape[-1]} weights, "
                f"not a multiple of {tensor.format.name}'s {tensor.format.block_weights}"
            )


def _walk(header: Header) -> tuple[str | None, int]:
    """What is wrong with the first misplaced tensor, if any, and the size that the file should have."""
    end, previous = 0, None
    for tensor in header.tensors:
        expected = aligned(end, header.alignment)
        if tensor.offset != expected:
            cause = _misplacement(tensor, previous, end, header.alignment)
            return f"tensor {tensor.name!r} {cause}: its offset is {tensor.offset}, not {expected}", 0
        format = tensor.format
        assert format
        end, previous = expected + prod(tensor.shape) // format.block_weights * format.block_bytes, tensor
    return None, header.data_start + end if header.tensors else 0


def _misplacement(tensor: TensorEntry, previous: TensorEntry | None, end: int, alignment: int) -> str:
    if previous and tensor.offset < end:
        return f"overlaps {previous.name!r}"
    if tensor.offset % alignment:
        return f"is not aligned to {alignment} bytes"
    return "is out of order or follows a gap"
