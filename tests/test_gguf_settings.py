"""Tokenizers and generation settings as checkpoints are published with them."""

import json

import numpy as np
import pytest
from tokenizers import Regex, pre_tokenizers

from bankml import BankmlError
from bankml.gate.texts import seeded_texts
from bankml.gguf import open_model
from bankml.gguf.writer import write_gguf
from bankml.hub.convert import convert
from bankml.hub.hf_vocabulary import tokenizer_metadata
from bankml.reference import transformers_model
from bankml.reference.llama import LlamaCpp
from bankml.text import Tokenizer
from support.gguf_files import CORPUS, VOCABULARY, byte_level_tokenizer, edit_json, split_by, write_checkpoint
from support.text import bpe_metadata, byte_metadata, write_vocabulary

LFM25 = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s"
)
CL100K = LFM25.replace("]?", "]?+").replace("]+[", "]++[") + "+"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s"
    r"|%s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = CASED % ("", "", r"\p{N}")
GPT4O = CASED % (*[r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"] * 2, r"\p{N}{1,3}")
TEXTS = [*CORPUS[:2], "they'LL millWalk HTTPServer a./\n/b \n\n \r\n  x\t\t1234 \n", "a<|im_end|> b"]
NEWER = ["default", "tekken", "tekken-num3", "gpt-4o", "deepseek-llm", "deepseek-coder", "deepseek-v3"]


def assert_gives(folder, encode):
    """Both we and llama.cpp give the checkpoint's own tokens."""
    metadata = tokenizer_metadata(folder, VOCABULARY)
    write_gguf(folder / "v.gguf", {"general.architecture": "llama", **metadata}, [])
    with LlamaCpp(folder / "v.gguf", vocab_only=True) as llama:
        for text in TEXTS:
            assert Tokenizer(metadata).encode(text, True) == llama.tokenize(text, True) == encode(text)
    return metadata


@pytest.mark.parametrize(
    ("pre", "pattern", "inverted", "ignore_merges"),
    [
        ("llama-bpe", LFM25, False, True),
        ("dbrx", LFM25, False, False),
        ("dbrx", CL100K, True, False),
        ("tekken", TEKKEN, False, True),
        ("gpt-4o", GPT4O, True, False),
    ],
    ids=["LFM2.5", "LFM2.5 with merges", "cl100k", "tekken", "GPT-4o"],
)
def test_a_splitting_rule_is_recognised(tmp_path, pre, pattern, inverted, ignore_merges):
    splitter = split_by(pattern)
    if inverted:
        splitter[0] = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    tokenizer = byte_level_tokenizer(splitter, ignore_merges)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    assert assert_gives(tmp_path, lambda text: tokenizer.encode(text).ids)["tokenizer.ggml.pre"] == pre


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_json_with_merges_txt_gives_transformers_tokens(tmp_path, kind):
    import transformers

    trained = byte_level_tokenizer()
    trained.model.save(str(tmp_path))
    edit_json(tmp_path / "vocab.json", **{"<|im_end|>": trained.get_vocab_size(with_added_tokens=False)})
    named = dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token"], "<|im_end|>")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **named}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert_gives(tmp_path, lambda text: theirs.encode(text, add_special_tokens=False))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="CLIPTokenizer")
    with pytest.raises(BankmlError, match="CLIPTokenizer"):
        tokenizer_metadata(tmp_path, VOCABULARY)


@pytest.mark.parametrize("pre", [*NEWER, None])
def test_a_pre_tokenizer_matches_llama_cpp_on_many_texts(tmp_path, caplog, pre):
    metadata = {key: value for key, value in bpe_metadata(pre).items() if value is not None}
    tokenizer = Tokenizer(metadata)
    with LlamaCpp(write_vocabulary(tmp_path / "v.gguf", metadata), vocab_only=True) as llama:
        for text in [*TEXTS, *seeded_texts(400, seed=1)]:
            assert tokenizer.encode(text) == llama.tokenize(text), text
    assert ("does not name its pre-tokenizer" in caplog.text) == (pre is None)


@pytest.mark.parametrize("pre", ["chatglm-bpe", "glm4", "inkling2"])
def test_some_pre_tokenizers_have_no_default_bos(tmp_path, pre):
    metadata = byte_metadata(["ab"], ["a b"], pre=pre)
    with LlamaCpp(write_vocabulary(tmp_path / "v.gguf", metadata), vocab_only=True) as llama:
        assert Tokenizer(metadata).bos is llama.bos is None


@pytest.mark.slow
def test_generation_settings_and_every_end_are_carried_over(tmp_path):
    folder, out = write_checkpoint(tmp_path / "ck", eos_token_id=[300, 303]), tmp_path / "out.gguf"
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.5, "min_p": None}
    edit_json(folder / "generation_config.json", eos_token_id=[301, 302, -1], **settings)
    convert(folder, out, "F16")
    file, tokenizer = open_model(out), Tokenizer.from_gguf(out)
    assert {
        key.removeprefix("general.sampling."): (value, file.value_types[key].item)
        for key, value in file.metadata.items()
        if key.startswith("general.sampling.")
    } == {
        "temp": (1, "FLOAT32"),
        "top_k": (20, "INT32"),
        "top_p": (0.75, "FLOAT32"),
        "penalty_repeat": (1.5, "FLOAT32"),
    }
    assert tokenizer.end_of_generation == {tokenizer.eos, 300, 301, 302, 303}
    with LlamaCpp(out, vocab_only=True) as llama:
        assert llama.end_of_generation() == {tokenizer.eos, 301, 302}
    for change, cause in (
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"top_k": 0.5}, "top_k must fit"),
    ):
        edit_json(folder / "generation_config.json", **change)
        with pytest.raises(BankmlError, match=cause):
            convert(folder, out, "F16")


@pytest.mark.slow
def test_a_mistral_checkpoint_is_a_llama_unless_it_has_a_window(tmp_path):
    folder, out = write_checkpoint(tmp_path / "ck", "mistral", sliding_window=None), tmp_path / "out.gguf"
    convert(folder, out, "F16")
    ids = list(range(30))
    with LlamaCpp(out) as llama:
        ours, theirs = llama.feed(ids, every=True), transformers_model.logits(folder, ids)
    assert np.std(ours - theirs) < 0.01 * theirs.std()
    edit_json(folder / "config.json", sliding_window=16)
    with pytest.raises(BankmlError, match="sliding_window"):
        convert(folder, out, "F16")
