import sys
import time

import numpy as np
import pytest

import bankml
from bankml import BankmlError
from bankml.gate.texts import seeded_texts
from bankml.reference.llama import LlamaCpp
from bankml.text import Tokenizer
from bankml.text.checks import MAX_TEXT_CHARACTERS
from bankml.text.pretokenizers import PRE_TOKENIZERS
from support.text import (
    bpe_metadata,
    byte_metadata,
    vectors_folder,
    vocabulary_metadata,
    write_vocabulary,
)

FAMILIES = ["gpt-2", "llama-bpe", "qwen2", "smollm", "starcoder", "lfm2", "dbrx", "qwen35"]


def assert_same_as_llama_cpp(path, texts):
    tokenizer = Tokenizer.from_gguf(path)
    with LlamaCpp(path, vocab_only=True) as oracle:
        for name in "size", "bos", "eos", "add_bos":
            assert getattr(tokenizer, name) == getattr(oracle, name), name
        assert tokenizer.end_of_generation == oracle.end_of_generation()
        for special in False, True:
            for text in texts:
                assert tokenizer.encode(text, special) == oracle.tokenize(text, special), (text, special)
            for token in range(min(tokenizer.size, 3000)):
                assert tokenizer.token_bytes(token, special) == oracle.token_bytes(token, special)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_published_vectors(name):
    path = vectors_folder() / f"ggml-vocab-{name}.gguf"
    tokenizer = bankml.Tokenizer.from_gguf(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_real_vocabularies_match_llama_cpp(name):
    assert_same_as_llama_cpp(vectors_folder() / f"ggml-vocab-{name}.gguf", seeded_texts(2000))


@pytest.mark.slow
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_matches_llama_cpp(pre, tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", bpe_metadata(pre))
    assert_same_as_llama_cpp(
        path, [*seeded_texts(2000 if pre in FAMILIES else 60), "a tokenizer 1234 <mask>"]
    )


def test_the_texts_tell_the_families_apart():
    names = ["gpt-2", "llama-bpe", "qwen2", "smollm", "dbrx", "qwen35"]
    tokenizers = [Tokenizer(bpe_metadata(name)) for name in names]
    results = {str([tokenizer.encode(text) for text in seeded_texts(60)]) for tokenizer in tokenizers}
    assert len(results) == len(names)


@pytest.mark.slow
def test_every_character_is_classed_as_llama_cpp_does(tmp_path):
    # Each merge fires only if the character stays in one word with the letter, digit or space before it.
    alphabet = byte_metadata()["tokenizer.ggml.tokens"]
    pairs = [(left, right) for left in "a1Ġ" for right in alphabet]
    metadata = byte_metadata(["".join(pair) for pair in pairs], map(" ".join, pairs), pre="gpt-2")
    assigned_planes = [*range(0xD800), *range(0xE000, 0x20100), *range(0x2A600, 0x34000, 7)]
    probes = [f"a{chr(code)}.1{chr(code)}. {chr(code)}." for code in assigned_planes]
    path = write_vocabulary(tmp_path / "v.gguf", metadata)
    tokenizer = Tokenizer(metadata)
    with LlamaCpp(path, vocab_only=True) as oracle:
        for start in range(0, len(probes), 128):
            text = "".join(probes[start : start + 128])
            assert tokenizer.encode(text) == oracle.tokenize(text), hex(assigned_planes[start])


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<PRE>", "<|im_end|>", "</s>"], {}),
        (["<|fim_pad|>", "<PRE>", "mine"], {"fim_pad_token_id": 258, "prefix_token_id": 258}),
        (["<|end|>", "<|return|>", "<|call|>", "<|start|>"], {}),
        (["</s>", "<|tool_response>"], {"eot_token_id": 7, "eom_token_id": 8}),
        (["", "<s>"], {"bos_token_id": 9999, "add_bos_token": True}),
    ],
)
def test_tokens_known_by_their_text_match_llama_cpp(extra, settings, tmp_path):
    metadata = byte_metadata([*extra, "ab"], ["a b"], **settings)
    assert_same_as_llama_cpp(write_vocabulary(tmp_path / "v.gguf", metadata), [" ".join(extra)])


def test_phi3_tokens_swallow_the_space_after_them(tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", bpe_metadata() | {"general.name": "Phi-3 mini"})
    assert_same_as_llama_cpp(path, seeded_texts(200))


def test_missing_bytes_and_repeated_merges_match_llama_cpp(tmp_path):
    metadata = byte_metadata(["ab", "bc", "!!"], ["a b", "b c", "a b", "! !"], eos_token_id=200)
    metadata["tokenizer.ggml.tokens"].remove("Ą")  # byte 4, which SmolLM2 lacks
    assert_same_as_llama_cpp(write_vocabulary(tmp_path / "v.gguf", metadata), ["abc", "!\x04!", "\x04"])


def test_ignore_merges_keeps_a_whole_word():
    pieces = (["Cr", "Croatia"], ["C r"])
    assert Tokenizer(byte_metadata(*pieces, pre="llama-bpe")).encode("Croatia") == [257]
    assert len(Tokenizer(byte_metadata(*pieces, pre="qwen2")).encode("Croatia")) == 6


@pytest.mark.parametrize("special", [False, True])
def test_decoding_undoes_encoding(special):
    spm = Tokenizer.from_gguf(vectors_folder() / "ggml-vocab-llama-spm.gguf")
    bpe = Tokenizer(bpe_metadata())
    for text in seeded_texts(300):
        assert bpe.decode(np.array(bpe.encode(text, special), np.int32)) == text
        assert spm.decode(spm.encode(text, special)) == text.replace("▁", " ")


def test_control_tokens_need_opting_in_and_user_defined_ones_do_not():
    tokenizer = Tokenizer(bpe_metadata())
    assert tokenizer.encode("<|im_end|>", special=True) == [2]
    assert 2 not in tokenizer.encode("<|im_end|>")
    assert len(tokenizer.encode("</think>")) == 1
    assert tokenizer.decode([2, *tokenizer.encode("</think>")], special=False) == "</think>"


@pytest.mark.parametrize("unit", ["a", " ", "\n", "7", "你", "<think>", " \n"])
def test_one_long_word_takes_near_linear_time(unit):
    tokenizer = Tokenizer(bpe_metadata())
    text = unit * (200_000 // len(unit.encode()))
    start = time.process_time()
    ids = tokenizer.encode(text)
    assert time.process_time() - start < 3  # quadratic work would take minutes
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (byte_metadata(pre="kimi-k2"), "'kimi-k2' is not supported"),
        (byte_metadata(model="bert"), "'bert' is not supported"),
        ({}, "no vocabulary"),
        ("model.gguf", "from_gguf"),
        (byte_metadata(tokens=[]), "at least 1"),
        (byte_metadata(tokens=[1, 2]), "array of str"),
        (byte_metadata(["a"]), "'a' more than once"),
        (byte_metadata(token_type=[1]), "token_type has 1 entries"),
        (byte_metadata(merges=["a b"]), "merges does not fit"),
        (byte_metadata(merges=["abcdefgh abcdefgh"]), "merges does not fit"),
        (byte_metadata(merges=["nonsense"]), "merges does not fit"),
        (byte_metadata(["a\udcff"]), "not valid UTF-8"),
        (byte_metadata(bos_token_id="1"), "bos_token_id must be of type int"),
        (byte_metadata(add_bos_token="no"), "add_bos_token must be"),
        (byte_metadata(model="llama"), "no tokenizer.ggml.scores"),
    ],
)
def test_bad_vocabularies_are_refused_by_name(metadata, cause):
    with pytest.raises(BankmlError, match=cause):
        Tokenizer(metadata)


def test_sentencepiece_without_byte_tokens_refuses_what_it_cannot_spell():
    tokenizer = Tokenizer(vocabulary_metadata(model="llama", tokens=["▁", "a", "▁a"], scores=[0.0] * 3))
    assert tokenizer.encode("a a") == [2, 2]
    with pytest.raises(BankmlError, match="no token"):
        tokenizer.encode("b")


def test_bad_text_and_ids_are_refused():
    tokenizer = Tokenizer(byte_metadata())
    for text, cause in ("a\ud83d", "U\\+D83D"), (b"a", "bytes"), ("a" * (MAX_TEXT_CHARACTERS + 1), "limit"):
        with pytest.raises(BankmlError, match=cause):
            tokenizer.encode(text)
    for ids in [-1], [256], [sys.maxsize * 4], [1.0], [True], [[1]], "ab", 5, None, np.array(1), np.ones(2):
        with pytest.raises(BankmlError, match="token id"):
            tokenizer.decode(ids)
