"""A converted vocabulary must make llama.cpp give the checkpoint's own tokens."""

import io
import json

import pytest
import sentencepiece
from gguf.constants import TokenType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from bankml import BankmlError
from bankml.gguf.writer import write_gguf
from bankml.hub.hf_vocabulary import tokenizer_metadata
from support.gguf_files import CORPUS, VOCABULARY, WORDS, byte_level_tokenizer, llama, split_by

TEXTS = [*CORPUS[:2], "they'LL mill 2024 geese \N{SNOWMAN}", "walk  walked\n"]
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    "".join(
        r"[^\r\n\p{L}\p{N}]?" + word + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    )
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.fixture
def converted(tmp_path):
    def convert(tokenizer=None, config=None, size=VOCABULARY, **settings):
        if tokenizer:
            tokenizer.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        metadata = tokenizer_metadata(tmp_path, size)
        write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama", **metadata}, [])
        keys = {
            key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()
        }
        return keys, llama(tmp_path / "vocabulary.gguf", vocab_only=True)

    return convert


@pytest.mark.parametrize(
    ("pre", "splitter", "ignore_merges"),
    [
        ("gpt-2", GPT2, False),
        ("smollm", pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]), False),
        ("qwen35", split_by(QWEN35), False),
        ("qwen2", split_by(WORDS % r"\p{N}"), False),
        ("llama-bpe", split_by(WORDS % r"\p{N}{1,3}"), True),
        ("gpt-4o", split_by(O200K), True),
        ("dbrx", split_by(WORDS % r"\p{N}{1,3}"), False),
    ],
)
def test_byte_level(converted, pre, splitter, ignore_merges):
    tokenizer = byte_level_tokenizer(splitter, ignore_merges)
    keys, model = converted(tokenizer)
    assert keys["pre"] == pre
    for text in [*TEXTS, "a<think>b<|im_end|>"]:
        assert model.tokenize(text.encode(), special=True) == tokenizer.encode(text).ids


@pytest.fixture
def pieces():
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=trained,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


def test_sentencepiece_model(converted, pieces, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 360}')
    keys, model = converted(
        added_tokens_decoder={"361": {"content": "<end>", "special": True}}, eos_token="<end>"
    )
    for text in TEXTS:
        assert model.tokenize(text.encode()) == pieces.encode(text, add_bos=True)
    assert keys["token_type"][360:363] == [TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED]
    assert model.token_eos() == 361


@pytest.mark.parametrize("spelling", ["normaliser", "first", "never"])
def test_sentencepiece_as_tokenizer_json(converted, pieces, spelling):
    ids = {pieces.id_to_piece(index): index for index in range(pieces.vocab_size())}
    cuts = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    # Ids in another order than the merges, so that scores cannot be read off them.
    shuffled = {piece: index if index < 259 else 618 - index for piece, index in ids.items()}
    tokenizer = Tokenizer(models.BPE(shuffled, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if spelling == "normaliser":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spelling, split=False)
    _, model = converted(tokenizer)
    for text in TEXTS:
        assert model.tokenize(text.encode()) == tokenizer.encode(text).ids


def gemma_tokenizer(pieces, *special):
    ids = {pieces.id_to_piece(index): index for index in range(pieces.vocab_size())}
    cuts = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    return tokenizer


@pytest.mark.parametrize("has_model", [True, False])
def test_gemma3(converted, pieces, tmp_path, caplog, has_model):
    if has_model:
        (tmp_path / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
    added = {"<end_of_turn>": True, "<unused0>": False, "▁▁▁": False, "<image_soft_token>": True}
    listed = {360 + n: {"content": text, "special": added[text]} for n, text in enumerate(added)}
    tokenizer = gemma_tokenizer(pieces, *added)
    config = {"text_config": {"eos_token_id": [2, 360]}}
    settings = {"added_tokens_decoder": listed, "bos_token": "<s>", "add_prefix_space": False}
    keys, model = converted(tokenizer, config, size=363, **settings)
    assert (keys["model"], keys["add_space_prefix"], keys["eos_token_ids"]) == ("llama", False, [2, 360])
    assert keys["tokens"][360:] == ["<end_of_turn>", "<unused0>", "   "]
    assert keys["token_type"][360:] == [TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED]
    assert (keys["scores"][359:] == [pieces.get_score(359), -1000, -1000, -1000]) == has_model
    assert "'<image_soft_token>' has no embedding" in caplog.text
    for text in TEXTS:
        assert model.tokenize(text.encode(), add_bos=False) == tokenizer.encode(text).ids


def test_gemma4(converted, pieces):
    tokenizer = gemma_tokenizer(pieces, "<|turn>", "<|channel>", "<mask>")
    listed = {361: {"content": "<|channel>", "special": True}}
    keys, model = converted(tokenizer, bos_token="<s>", mask_token="<mask>", added_tokens_decoder=listed)
    assert (keys["model"], keys["mask_token_id"], set(keys["scores"])) == ("gemma4", 362, {-1000})
    assert keys["token_type"][360:362] == [TokenType.CONTROL, TokenType.USER_DEFINED]
    for text in "".join(TEXTS).splitlines():  # unlike Gemma's, these pieces cross line ends
        assert model.tokenize(text.encode()) == [1, *tokenizer.encode(text).ids]


def test_special_ids_and_bos(converted):
    tokenizer = byte_level_tokenizer()
    begin, end = tokenizer.token_to_id("<|begin|>"), tokenizer.token_to_id("<|im_end|>")
    keys, _ = converted(
        tokenizer, {"eos_token_id": [end, 3], "pad_token_id": -1}, bos_token={"content": "<|begin|>"}
    )
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (begin, end, False)
    assert "padding_token_id" not in keys
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|begin|> $A", special_tokens=[("<|begin|>", begin)]
    )
    _, model = converted(tokenizer, add_bos_token=False, pad_token="<never added>")
    assert model.tokenize(b"mill") == tokenizer.encode("mill").ids


def test_chat_templates(converted, tmp_path):
    tokenizer = byte_level_tokenizer()
    assert converted(tokenizer, chat_template="one")[0]["chat_template"] == "one"
    listed = [{"name": "default", "template": "two"}, {"name": "tool_use", "template": "three"}]
    keys, _ = converted(tokenizer, chat_template=listed)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("two", "three")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "the processor\'s"}')
    assert converted(tokenizer, chat_template="one")[0]["chat_template"] == "the processor's"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffour\r\nfive")
    assert converted(tokenizer, chat_template="one")[0]["chat_template"] == "four\nfive"


def lowercasing():
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: byte_level_tokenizer(split_by(r"\w+")), {}, "not recognised"),
        (lambda: byte_level_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=True)), {}, "not recognised"),
        (lambda: byte_level_tokenizer(pre_tokenizers.Whitespace()), {}, "not recognised"),
        (lambda: byte_level_tokenizer(ignore_merges=True), {}, "not recognised"),
        (lowercasing, {}, "not recognised.*Lowercase"),
        (lambda: Tokenizer(models.WordPiece({"[UNK]": 0})), {}, "WordPiece"),
        (byte_level_tokenizer, {"size": 300}, "'<think>' has id .* vocab_size is 300"),
        (byte_level_tokenizer, {"eos_token": "<absent>"}, "eos_token '<absent>' is not in the vocabulary"),
        (byte_level_tokenizer, {"add_bos_token": True}, "no bos_token"),
        (byte_level_tokenizer, {"added_tokens_decoder": {"x": 1}}, "added_tokens_decoder"),
        (byte_level_tokenizer, {"chat_template": 3}, "chat_template"),
    ],
)
def test_what_would_tokenise_differently_is_refused(converted, make, settings, message):
    with pytest.raises(BankmlError, match=message):
        converted(make(), **settings)
