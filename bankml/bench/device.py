"""Whole requests on one device, each as a record of its own, with the device's state before and after."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

from bankml import outputs
from bankml.bench import machine
from bankml.bench.validity import request_disturbances
from bankml.conformance.result import kind_of
from bankml.engine import Engine, Session
from bankml.errors import BankmlError
from bankml.matmul.catalogue import ladder
from bankml.model.binding import users_kernels
from bankml.outputs import Kind, Output, json_kind, text_in
from bankml.parsing import dump_json, read_versioned
from bankml.scoring.texts import text_of
from bankml.text.checks import checked_count

RECORD_VERSION = 1
MAX_REQUESTS = 10_000
_MAX_FROZEN_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Frozen:
    """The ids that greedy decoding gave for one model and prompt."""

    version: Literal[1]
    model_sha256: str
    prompt_sha256: str
    generated_ids: tuple[int, ...]


def _holds_requests(path: Path) -> bool:
    keys = {"version", "request", "warm_up", "generated_ids", "model_sha256"}
    records = map(json.loads, text_in(path).splitlines())
    return all(isinstance(record, dict) and record.keys() >= keys for record in records)


FROZEN = json_kind("frozen record", "version", "model_sha256", "prompt_sha256", "generated_ids", more=False)
REQUESTS = Kind("file of requests", _holds_requests)


def read_frozen(path: Path) -> Frozen:
    return read_versioned(Frozen, path, _MAX_FROZEN_BYTES, "frozen record")


def write_frozen(path: Path, record: dict[str, Any]) -> None:
    frozen = Frozen(1, record["model_sha256"], record["prompt_sha256"], tuple(record["generated_ids"]))
    outputs.write({Output(path, FROZEN): dump_json(frozen)})


def prompt_ids(engine: Engine, length: int) -> list[int]:
    """The start of the sample text, repeated if it is too short."""
    tokenizer = engine.tokenizer
    return tokenizer.with_bos(list(islice(cycle(tokenizer.encode(text_of(None))), length)))[:length]


def requests(
    engine: Engine, prompt: int, decode: int, warm_ups: int, samples: int, frozen: Frozen | None
) -> Iterator[dict[str, Any]]:
    """Each starts from an empty cache, takes a token from the prompt's logits, and decodes `decode` more."""
    checked_count("warm-ups", warm_ups, 0, MAX_REQUESTS)
    checked_count("samples", samples, 1, MAX_REQUESTS)
    if prompt + decode > engine.context:
        raise BankmlError(f"{prompt:,} and {decode:,} tokens exceed the context of {engine.context:,}")
    engine.model.refuse_to_time_faults()
    ids = prompt_ids(engine, prompt)
    common = _provenance(engine, ids)
    if frozen:
        _require_same_request(frozen, common, decode)
    session, expected = engine.session(), list(frozen.generated_ids) if frozen else None
    fallbacks = _fallbacks(engine)
    for number in range(warm_ups + samples):
        measured, reasons = _request(session, ids, decode, max(engine.threads, engine.prefill_threads))
        expected = expected or measured["generated_ids"]
        wrong = [at for at, token in enumerate(measured["generated_ids"]) if token != expected[at]]
        if wrong:
            source = "the frozen record" if frozen else "the first request"
            reasons.append(f"the generated ids differ from {source}'s, from token {wrong[0]}")
        yield {
            "version": RECORD_VERSION,
            "request": number,
            "warm_up": number < warm_ups,
            **measured,
            "matches_frozen": not wrong if frozen else None,
            "fast_path": not fallbacks,
            "invalid_reasons": [*reasons, *fallbacks],
            **common,
        }


def _provenance(engine: Engine, ids: list[int]) -> dict[str, Any]:
    host = machine.describe_machine()
    code = {
        f"{kind_of(kernel)} {kernel.name}": kernel.sha256 for kernel in users_kernels(engine.model.kernels)
    }
    return {
        "model": engine.name,
        "synthetic": engine.file.synthetic,
        "model_sha256": engine.file.sha256(),
        "prompt_sha256": hashlib.sha256(json.dumps(ids).encode()).hexdigest(),
        "kernels": engine.kernel_names,
        **({"kernels_sha256": code} if code else {}),
        **({"kv": engine.kv} if engine.kv != "F16" else {}),
        "threads": engine.threads,
        "prefill_threads": engine.prefill_threads,
        "cpu": host.cpu,
        "system": host.system,
        "software": asdict(machine.describe_software(None)),
    }


def _require_same_request(frozen: Frozen, common: dict[str, Any], decode: int) -> None:
    if frozen.model_sha256 != common["model_sha256"]:
        raise BankmlError(f"the frozen record is of another model, with sha256 {frozen.model_sha256!r:.70}")
    if frozen.prompt_sha256 != common["prompt_sha256"]:
        raise BankmlError("the frozen record is of another prompt; give the length that it was made with")
    if len(frozen.generated_ids) <= decode:
        raise BankmlError(f"the frozen record covers {len(frozen.generated_ids) - 1} decoded tokens only")


def _fallbacks(engine: Engine) -> list[str]:
    """Matmuls on the bottom rung of their ladder, which uses none of the CPU's vector instructions."""
    kernels = dict.fromkeys(layer.kernel for layer in engine.model.layers.values())
    return [
        f"{kernel.format} ran on {kernel.name!r}, which is not a tuned kernel"
        for kernel in kernels
        if kernel == ladder(kernel.format)[0] or kernel.name.endswith("reference")
    ]


def _request(session: Session, ids: list[int], decode: int, threads: int) -> tuple[dict[str, Any], list[str]]:
    session.reset()
    created, before, used = datetime.now(UTC), machine.device_state(), machine.usage()
    start = time.perf_counter()
    logits = session.feed(ids)
    fed = time.perf_counter()
    generated = [int(logits.argmax())]
    first = time.perf_counter()
    for _ in range(decode):
        generated.append(int(session.feed(generated[-1:]).argmax()))
    end = time.perf_counter()
    conditions, after = machine.conditions_of(machine.usage() - used), machine.device_state()
    reasons = request_disturbances(conditions, threads, len(before["affinity"]))
    reasons += [f"the {name} changed" for name in ("affinity", "governor") if before[name] != after[name]]
    return {
        "created": created.isoformat(timespec="seconds"),
        "prompt_tokens": len(ids),
        "decoded_tokens": decode,
        "prefill_tokens_per_s": len(ids) / (fed - start),
        "decode_tokens_per_s": decode / (end - first),
        "time_to_first_token_s": first - start,
        "before": before,
        "after": after,
        "generated_ids": generated,
    }, reasons
