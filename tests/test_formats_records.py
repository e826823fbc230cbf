"""A record that cannot work is refused on import, by its name and the cause."""

from dataclasses import replace
from types import ModuleType

import pytest

from bankml.gguf.formats import FORMATS_BY_ID, formats_by_id
from bankml_kernels.formats import q4_0
from bankml_kernels.formats.checks import records_in
from bankml_kernels.formats.record import Coded, Field, centred, packed

NEW = Coded("NEW", 4093, 32, 14, levels=centred(3), codes=packed(2, 3), d=packed(0, 16, 32))


def listed(**change):
    module = ModuleType("formats.new")
    module.Q4_0, module.NEW = q4_0.Q4_0, replace(NEW, **change)
    return formats_by_id(FORMATS_BY_ID.values(), records_in([module, q4_0]).values())


def test_a_sound_record_is_listed_beside_one_that_it_imports():
    assert {type_id: format.name for type_id, format in listed().items()} == {
        type_id: format.name for type_id, format in FORMATS_BY_ID.items()
    } | {4093: "NEW"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Q4_0"}, r"Q4_0 \(in new.py, q4_0.py\) and Q4_0 \(in new.py\) have the same name"),
        ({"type_id": 2}, r"Q4_0 .* and NEW \(in new.py\) have the same type id, 2"),
        ({"type_id": 15}, "NEW has the type id 15, but ggml's Q8_K has the id 15"),
        ({"name": "Q8_K"}, "Q8_K has the type id 4093, but ggml's Q8_K has the id 15"),
        ({"type_id": 4096}, "NEW has the type id 4096; it must be from 0 to 4095"),
        ({"type_id": 31}, "NEW has the type id 31, which ggml has withdrawn"),
        ({"name": "Q8_K", "type_id": 15}, "Q8_K .* ggml's has 256 weights in 292 bytes"),
        ({"activations": "q8_1"}, "NEW .* `activations` is Q8_0 or Q8_1, not 'q8_1'"),
        ({"activations": "Q8_K"}, "NEW .* `activations` is Q8_0 or Q8_1, not 'Q8_K'"),
        ({"name": "New"}, "New .* upper case"),
        ({"codes": packed(1, 3)}, "NEW .* `codes` and `d` overlap: both read bit 0 of byte 1"),
        ({"block_bytes": 13}, "NEW .* `codes` is 32 x 3 bits, and reads past the block's 13 bytes"),
        ({"d": packed(0, 16)}, "NEW .* with a span of 1, `d` is 32 x 16 bits, and reads past"),
        ({"d": packed(0, 16, 64)}, "NEW .* span of `d`, 64, does not divide"),
        ({"codes": Field(3, 1, lambda block, i: block[2 + i // 4] & 7)}, "NEW .* `codes` .* reads 24 of"),
        ({"codes": Field(3, 1, lambda block, i: block[2 + i // 4])}, "NEW .* more than its 3 bits"),
        ({"levels": centred(2)}, "NEW .* 3-bit codes need 8 levels, not 4"),
        ({"levels": (*range(7), 300)}, "NEW .* from -128 to 127"),
        ({"d": packed(0, 8, 32)}, "NEW .* no field reads byte 1"),
    ],
)
def test_a_record_that_cannot_work_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        listed(**change)
