import gc
import hashlib
import time

import gguf
import numpy as np
import psutil
import pytest

from bankml import BankmlError
from bankml.architectures.qwen3 import QWEN3
from bankml.gate.raw_gguf import F32, STRING, key, raw_gguf
from bankml.gguf import format_named, open_model, read_metadata
from bankml.gguf.writer import PendingTensor, pending_values, write_gguf
from bankml.hub.convert import convert
from bankml.hub.synthetic_vocabulary import synthetic_vocabulary
from bankml.reference.llama import reads_header
from support.gguf_files import write_shards

TYPED = {
    "UINT8": 255,
    "INT8": -128,
    "UINT16": 65535,
    "INT16": -32768,
    "UINT32": 2**32 - 1,
    "INT32": -(2**31),
    "UINT64": 2**64 - 1,
    "INT64": -(2**63),
    "FLOAT32": float(np.float32(0.1)),
    "FLOAT64": 0.1,
    "BOOL": True,
    "STRING": "né\0\n",
}
MATRIX = np.random.default_rng(0).standard_normal((2, 3, 64)).astype(np.float32)


@pytest.fixture
def foreign(tmp_path):
    """Written by the gguf package, with every value type alone and in an array."""
    writer = gguf.GGUFWriter(tmp_path / "foreign.gguf", "other")
    writer.add_custom_alignment(256)
    for name, value in TYPED.items():
        kind = gguf.GGUFValueType[name]
        writer.add_key_value(f"one.{name}", value, kind)
        writer.add_key_value(f"two.{name}", [value, value], gguf.GGUFValueType.ARRAY, sub_type=kind)
    writer.add_tensor("blk.0.ffn_up_exps.weight", MATRIX)
    writer.add_tensor("table", np.arange(5, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "foreign.gguf"


def test_reads_what_the_gguf_package_writes(foreign):
    model = open_model(foreign)
    for name, value in TYPED.items():
        assert (model.metadata[f"one.{name}"], model.metadata[f"two.{name}"]) == (value, [value, value])
        assert type(model.metadata[f"one.{name}"]) is type(value)
    tensor = model.tensors["blk.0.ffn_up_exps.weight"]
    assert (tensor.shape, tensor.rows, tensor.cols, tensor.blocks.shape) == ((2, 3, 64), 6, 64, (6, 256))
    np.testing.assert_array_equal(tensor.values(), MATRIX)
    assert (model.name, model.architecture, model.synthetic) == ("foreign", "other", False)
    assert model.sha256() == hashlib.sha256(foreign.read_bytes()).hexdigest()


def test_converting_keeps_every_value_and_its_type(foreign, tmp_path):
    convert(foreign, tmp_path / "out.gguf", "F16")
    before, after = gguf.GGUFReader(foreign), gguf.GGUFReader(tmp_path / "out.gguf")
    for name, field in before.fields.items():
        if name != "GGUF.kv_count":
            assert (after.fields[name].types, after.fields[name].contents()) == (
                field.types,
                field.contents(),
            )
    np.testing.assert_array_equal(after.tensors[0].data, MATRIX.astype(np.float16))
    np.testing.assert_array_equal(after.tensors[1].data, np.arange(5))
    assert reads_header(tmp_path / "out.gguf")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 2, 8, 64, 8192])
def test_versions_and_alignments(tmp_path, version, alignment):
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_gguf([key("general.alignment", alignment)], version=version, alignment=alignment))
    assert reads_header(path)
    tensors = open_model(path).tensors.values()
    assert [np.unique(tensor.blocks).tolist() for tensor in tensors] == [[1], [2], [3]]
    assert [tensor.values().shape for tensor in tensors] == [(16, 128), (3, 64), (5,)]


def test_scalar_and_empty_tensors(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_gguf(tensors=[("scalar", (), F32), ("empty", (0, 4), F32)]))
    assert [tensor.values().shape for tensor in open_model(path).tensors.values()] == [(1,), (0, 4)]


def test_text_that_is_not_utf8_plays_and_tokens_keep_their_bytes(tmp_path):
    path, tokens = tmp_path / "model.gguf", key("tokens", [b"\xff\xfe", b"ok"], STRING)
    path.write_bytes(raw_gguf([key("general.name", b"caf\xe9"), tokens]))
    assert open_model(path).name == "caf\ufffd"
    convert(path, tmp_path / "out.gguf", "F16")
    assert tokens in (tmp_path / "out.gguf").read_bytes()


def test_shards_hash_end_to_end_and_convert_to_one_file(tmp_path):
    paths = write_shards(tmp_path, [[("a", (4,), F32)], [("b", (4,), F32)]])
    assert (
        open_model(paths[1]).sha256() == hashlib.sha256(b"".join(p.read_bytes() for p in paths)).hexdigest()
    )
    convert(paths[1], tmp_path / "whole.gguf", "F16")
    assert list(open_model(tmp_path / "whole.gguf").tensors) == ["a", "b"]
    with pytest.raises(BankmlError, match="part of the source"):
        convert(paths[1], paths[0], "F16")


def test_blocks_are_a_lasting_read_only_view_whose_pages_can_be_dropped(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, {}, [pending_values("w", np.ones((4096, 2048), np.float32))])
    tensor = open_model(path).tensors["w"]
    gc.collect()
    assert not tensor.blocks.flags.writeable
    assert tensor.blocks.max() == 128
    resident = psutil.Process().memory_info().rss
    tensor.release()
    assert resident - psutil.Process().memory_info().rss > tensor.nbytes * 0.8
    assert tensor.blocks.max() == 128


def test_a_large_vocabulary_reads_quickly_but_is_not_a_model(tmp_path):
    path, metadata = tmp_path / "vocabulary.gguf", synthetic_vocabulary(151669, QWEN3)
    write_gguf(path, metadata, [])
    start = time.process_time()
    assert read_metadata(path) == metadata
    assert time.process_time() - start < 1
    with pytest.raises(BankmlError, match="no tensors"):
        open_model(path)


@pytest.mark.parametrize(
    ("metadata", "tensor", "message"),
    [
        ({}, PendingTensor("w", format_named("F32"), (2,), lambda: [np.zeros(7, np.uint8)]), "needs 8 bytes"),
        ({}, pending_values("n" * 64, MATRIX), "tensor name is 64"),
        ({"general.alignment": 3}, pending_values("w", MATRIX), "power of two"),
        ({"big": 2**32}, pending_values("w", MATRIX), "cannot store 'big'"),
    ],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, metadata, tensor, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"old")
    with pytest.raises(BankmlError, match=message):
        write_gguf(path, metadata, [tensor])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
