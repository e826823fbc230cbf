"""The whole decoder against llama.cpp's, tensor by tensor."""

from collections.abc import Iterator

from bankml.engine import Engine
from bankml.gate.bits import same_rows
from bankml.gate.checks import Check, Outcome, each_engine, random_ids
from bankml.gate.differences import differences
from bankml.gate.op_rows import FAR_POSITIONS
from bankml.gate.traces import llama_tensors, traced_llama

_TOKENS, _QKV_TOKENS = 28, 3
# The last batch is a lone token, just too short for tiles, just long enough, or follows llama.cpp's 2,048.
_PROMPT_LENGTHS = 513, 575, 576, 1100, 2060


def _whole_model(engine: Engine) -> Iterator[Outcome]:
    # Only a batch's last token gets through the last layer, so the tokens are also fed one by one.
    ids = random_ids(engine, _TOKENS)
    for difference in differences(engine, None, [*([token] for token in ids), ids]):
        yield f"{difference.tensor} at position {difference.position}", not difference.differing


def _qkv(engine: Engine) -> Iterator[Outcome]:
    """The first Q, K and V depend on nothing in the KV cache, so both sides can start anywhere."""
    head_size = engine.model.decoder.config.head_size
    with traced_llama(engine, _QKV_TOKENS) as llama:
        for position in FAR_POSITIONS:
            ids = random_ids(engine, _QKV_TOKENS, position)
            llama.reset(position)
            theirs = llama_tensors(llama, ids)
            for node, values in engine.session().pass_of(_QKV_TOKENS).trace(ids, position):
                if node.name.endswith((".attn_v", ".rope_q", ".rope_k")):
                    heads = (x.reshape(-1, head_size) for x in (values, theirs[node.name]))
                    yield f"{node.name} from position {position}", same_rows(*heads)
                if node.name.endswith(".rope_k"):
                    break


def _batches(engine: Engine) -> Iterator[Outcome]:
    with traced_llama(engine, max(_PROMPT_LENGTHS)) as llama:
        for length in _PROMPT_LENGTHS:
            ids = random_ids(engine, length)
            llama.reset()
            theirs = llama_tensors(llama, ids)
            for node, ours in engine.session().trace(ids):
                if node.op == "attention" or node.name == "output":
                    name, expected = f"{node.name} after {length} tokens", theirs[node.name]
                    alike = expected.size == ours.size
                    yield name, alike and same_rows(ours, expected.reshape(ours.shape))


CHECKS = (
    Check(
        "qkv",
        "the first layer's Q, K and V heads, with the model's RoPE out to 65,000, have llama.cpp's bits",
        100,
        lambda setup: each_engine(setup, setup.models, _qkv),
    ),
    Check(
        "batches",
        "prompts of 513 to 2,060 tokens end in the same batch as llama.cpp's, with the same bits",
        100,
        lambda setup: each_engine(setup, setup.small_models, _batches),
    ),
    Check(
        "whole model",
        "every tensor of every layer, the last norm and the logits have llama.cpp's bits, for 28 tokens one "
        "by one and then as a batch",
        3 * _TOKENS,
        lambda setup: each_engine(setup, setup.models, _whole_model),
    ),
)
