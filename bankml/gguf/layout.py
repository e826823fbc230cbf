"""Checks that one file's tensors have known types and lie end to end inside it, as ggml demands."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from bankml.errors import BankmlError
from bankml.gguf.formats import FORMATS_BY_ID, Format, format_named
from bankml.gguf.header import Header, MalformedError, TensorEntry, TruncatedError, aligned

_Q2_0 = format_named("Q2_0")
_EARLY_Q2_0 = Format("Q2_0", _Q2_0.type_id, block_weights=128, block_bytes=34)
_FORK = "belongs to a fork of llama.cpp; use the model's Q1_0 or Q2_0 (g64) file"
_WITHDRAWN = "ggml has withdrawn; use the model's plain Q4_0 or IQ4_NL file"
_TYPE_ADVICE = dict.fromkeys((142, 143), _FORK) | dict.fromkeys((4, 5, 31, 32, 33, 36, 37, 38), _WITHDRAWN)


def layout_faults(header: Header, file_bytes: int) -> list[BankmlError]:
    if faults := [*_unknown_types(header), *_ragged_rows(header)]:
        return faults
    misplaced, end = _walk(header, FORMATS_BY_ID)
    if (misplaced or end > file_bytes) and _is_early_ternary(header, file_bytes):
        return [
            MalformedError(
                "its Q2_0 tensors (type 42) take 34 bytes per 128 weights, as in early ternary Bonsai files, "
                "where ggml's take 18 per 64; use the model's g64 file"
            )
        ]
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
        yield MalformedError(f"{subject} type {type_id}, which {_TYPE_ADVICE.get(type_id, 'is unknown')}")


def _ragged_rows(header: Header) -> Iterator[BankmlError]:
    for tensor in header.tensors:
        if tensor.format and not tensor.format.fits(tensor.shape[-1]):
            yield MalformedError(
                f"tensor {tensor.name!r} has rows of {tensor.shape[-1]} weights, "
                f"not a multiple of {tensor.format.name}'s {tensor.format.block_weights}"
            )


def _walk(header: Header, formats: dict[int, Format]) -> tuple[str | None, int]:
    """What is wrong with the first misplaced tensor, if any, and the size that the file should have."""
    end, previous = 0, None
    for tensor in header.tensors:
        expected = aligned(end, header.alignment)
        if tensor.offset != expected:
            cause = _misplacement(tensor, previous, end, header.alignment)
            return f"tensor {tensor.name!r} {cause}: its offset is {tensor.offset}, not {expected}", 0
        format = formats[tensor.type_id]
        end, previous = expected + prod(tensor.shape) // format.block_weights * format.block_bytes, tensor
    return None, header.data_start + end if header.tensors else 0


def _misplacement(tensor: TensorEntry, previous: TensorEntry | None, end: int, alignment: int) -> str:
    if previous and tensor.offset < end:
        return f"overlaps {previous.name!r}"
    if tensor.offset % alignment:
        return f"is not aligned to {alignment} bytes"
    return "is out of order or follows a gap"


def _is_early_ternary(header: Header, file_bytes: int) -> bool:
    ternary = [tensor for tensor in header.tensors if tensor.format == _Q2_0]
    if not ternary or not all(_EARLY_Q2_0.fits(tensor.shape[-1]) for tensor in ternary):
        return False
    misplaced, end = _walk(header, FORMATS_BY_ID | {_Q2_0.type_id: _EARLY_Q2_0})
    # Where the offsets suit both layouts, only the file's size tells this from a cut.
    offsets_decide = _walk(header, FORMATS_BY_ID)[0] is not None
    return not misplaced and (offsets_decide or file_bytes in (end, aligned(end, header.alignment)))
