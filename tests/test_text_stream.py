import random

import pytest

from bankml import BankmlError
from bankml.gate.texts import seeded_texts
from bankml.text import TextStream, Tokenizer
from support.text import bpe_metadata, byte_metadata


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(bpe_metadata())


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def test_an_emoji_split_across_tokens_arrives_whole():
    tokenizer = Tokenizer(byte_metadata())
    assert pieces(TextStream(tokenizer), tokenizer.encode("🦙")) == ["", "", "", "🦙", ""]


def test_the_start_of_a_stop_string_is_held_and_then_flushed():
    tokenizer = Tokenizer(byte_metadata())
    stream = TextStream(tokenizer, "CD!")
    assert pieces(stream, tokenizer.encode("ABCD")) == ["A", "B", "", "", "CD"]
    assert not stream.stopped


def test_text_before_a_stop_string_in_the_same_token_is_kept():
    stream = TextStream(Tokenizer(byte_metadata(["?Ċ"])), ["\n"])
    assert pieces(stream, [256, 40]) == ["?", "", ""]
    assert (stream.stopped, stream.stop_string) == (True, "\n")


def test_an_end_token_stops_the_stream_and_releases_what_was_held(tokenizer):
    stream = TextStream(tokenizer, ["ab"])
    assert pieces(stream, [*tokenizer.encode("a"), tokenizer.eos, *tokenizer.encode("b")]) == [
        "",
        "a",
        "",
        "",
    ]
    assert (stream.stopped, stream.stop_string) == (True, None)


def test_control_tokens_show_only_on_request(tokenizer):
    ids = tokenizer.encode("<|im_start|><think>", special=True)
    assert "".join(pieces(TextStream(tokenizer), ids)) == "<think>"
    assert "".join(pieces(TextStream(tokenizer, special=True), ids)) == "<|im_start|><think>"


def test_any_tokens_stream_to_their_decoding(tokenizer):
    rng = random.Random(0)
    ordinary = sorted(set(range(400)) - tokenizer.end_of_generation)
    for _ in range(300):
        ids = rng.choices(ordinary, k=20)
        assert "".join(pieces(TextStream(tokenizer), ids)) == tokenizer.decode(ids, special=False)


def test_the_reply_ends_before_the_first_stop_string_to_be_completed(tokenizer):
    rng = random.Random(0)
    for text in filter(None, seeded_texts(500)):
        stops = [
            text[at : at + rng.randrange(1, 9)] + rng.choice(["", "", "!"]) for at in (len(text) // 2,) * 2
        ]
        stops.append(text[len(text) // 3 :][:12])
        heard = next((text[:n] for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
        expected = text if heard is None else min(heard.removesuffix(stop) for stop in stops)
        assert "".join(pieces(TextStream(tokenizer, stops), tokenizer.encode(text))) == expected


@pytest.mark.parametrize("stop", ["", [""], [3], 3, b"x", ["a"] * 257, "a" * 5000, "\ud800"], ids=range(8))
def test_bad_stop_strings_are_refused(tokenizer, stop):
    with pytest.raises(BankmlError, match="stop string"):
        TextStream(tokenizer, stop)
