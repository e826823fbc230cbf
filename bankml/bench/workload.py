"""Which matmuls one token needs, worked out from the tensors alone, so that any architecture has a budget."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from bankml.architectures.storage import place_of
from bankml.bench.records import LeftOut, Matmul, Model
from bankml.errors import BankmlError
from bankml.gguf import ModelFile, Tensor, can_dequantise
from bankml.gguf.mixtures import bits_per_weight, mixture_of
from bankml.reference.ggml_types import Stack

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_SLICE_BYTES = 48 << 20  # for each thread
_SLOWER_PROMPT = 8  # about how many tokens' time a short prompt's matmul takes
_EXPERTS = re.compile(r"_(ch)?exps$")
_ENCODERS = ("v.", "a.", "mm.", "enc.")  # vision, audio, their projector, and text
_PER_HEAD = ("attn_k_b", "attn_v_b")  # three-dimensional, and every head is used by every token

# The kinds that llama.cpp's table of tensors gives an operation other than a matmul for each token.
_NOT_MATMULS = {
    r"embd$|embed_tokens$|embedding$|^token_types$|rel_b$|_ape$|tid2eid$": "a table that is only looked up",
    r"conv(1d|\d)?(_[qkv])?$|\.dw$": "a convolution",
    r"norm|bias$|lerp|scale$|^ssm_[ad]$|^time_mix_(first|decay|r_k)$": "applied element by element",
}
# A block's stages in the order that they run. Kinds within a stage multiply the same vector.
_STAGES = (
    (
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_qkv",
        "attn_gate",
        "attn_q_a",
        "attn_kv_a_mqa",
        "attn_qkv_gate",
        "ssm_beta",
        "ssm_alpha",
        "ssm_beta_alpha",
    ),
    (),  # any other kind, in the file's order, each with its own input
    ("attn_output",),
    (
        "ffn_gate_inp",
        "ffn_gate",
        "ffn_up",
        "ffn_gate_exps",
        "ffn_up_exps",
        "ffn_gate_up_exps",
        "ffn_gate_shexp",
        "ffn_up_shexp",
    ),
    ("ffn_down",),
    ("ffn_down_exps",),
    ("ffn_down_shexp",),
    ("inp_gate",),
    ("proj",),
    ("output",),
)
_OTHER_STAGE = _STAGES.index(())
_PLACES = {kind: (stage, place) for stage, kinds in enumerate(_STAGES) for place, kind in enumerate(kinds)}


@dataclass(frozen=True)
class Job:
    """A matmul with its weights."""

    index: int  # among the model's matmuls
    matmul: Matmul
    blocks: np.ndarray  # uint8 (rows, row_bytes)
    stack: Stack | None = None  # of as many experts as a token uses

    def first_rows(self, rows: int) -> "Job":
        return self.holding(self.blocks[:rows])

    def holding(self, blocks: np.ndarray) -> "Job":
        """With these rows in place of its own, as one plain matrix."""
        old, rows = self.matmul, len(blocks)
        resized = replace(old, rows=rows, nbytes=blocks.nbytes, blocks=old.blocks // old.rows * rows)
        return Job(self.index, resized, blocks)


def token_workload(file: ModelFile) -> tuple[Model, list[Job]]:
    """The model's record, and one token's matmuls in the order that they run."""
    jobs, left_out = [], []
    for tensor in file.tensors.values():
        if reason := _reason_to_leave_out(tensor, file):
            left_out.append(LeftOut(tensor.name, tensor.nbytes, reason))
        else:
            jobs.append(_job(tensor, file))
    if not jobs:
        raise BankmlError("this file has no weight matrix that a token is multiplied by, so nothing to time")
    jobs = list(_in_running_order(jobs))
    matmuls = tuple(job.matmul for job in jobs)
    model = Model(
        name=file.name.encode(errors="replace").decode(),  # it may be a file's name, in any encoding
        architecture=file.architecture,
        synthetic=file.synthetic,
        sha256=file.sha256(),
        main_format=formats_by_bytes(jobs)[0],
        matmuls=matmuls,
        left_out=tuple(left_out),
        notes=tuple(_notes(matmuls, file)),
        mixture=mixture_of(file),
        bits_per_weight=bits_per_weight(file),
    )
    return model, jobs


def formats_by_bytes(jobs: Sequence[Job]) -> list[str]:
    totals: Counter[str] = Counter()
    for job in jobs:
        totals[job.matmul.format] += job.matmul.nbytes
    return [format for format, _ in totals.most_common()]


def total_bytes(jobs: Sequence[Job]) -> int:
    return sum(job.matmul.nbytes for job in jobs)


def total_weights(jobs: Sequence[Job]) -> int:
    return sum(job.matmul.rows * job.matmul.cols for job in jobs)


def of_format(jobs: Sequence[Job], format: str) -> list[Job]:
    return [job for job in jobs if job.matmul.format == format]


def sharing_an_input(jobs: Sequence[Job]) -> list[list[Job]]:
    return [list(group) for _, group in groupby(jobs, lambda job: job.matmul.input)]


def sliced(jobs: Sequence[Job], tokens: int, threads: int) -> list[list[Job]]:
    """In runs that take milliseconds: short beside a machine's drift, and long beside starting them."""
    groups, least = sharing_an_input(jobs), threads * _SLICE_BYTES // min(tokens, _SLOWER_PROMPT)
    slices: list[list[Job]] = [[]]
    left = total_bytes(jobs)
    for group in groups:
        if total_bytes(slices[-1]) >= least and left >= least:
            slices.append([])
        slices[-1] += group
        left -= total_bytes(group)
    return slices


def first_layers(jobs: Sequence[Job], nbytes: int, weights: float = math.inf) -> list[Job]:
    """The fewest whole layers that hold `nbytes` or `weights`, or all of `jobs`."""
    chosen: list[Job] = []
    for _, layer in groupby(jobs, lambda job: job.matmul.layer):
        if nbytes <= 0 or weights <= 0:
            break
        members = list(layer)
        chosen += members
        nbytes -= total_bytes(members)
        weights -= total_weights(members)
    return chosen


def _header_count(file: ModelFile, key: str) -> int:
    value = file.metadata.get(f"{file.architecture}.{key}")
    return int(value) if isinstance(value, int | np.integer) and value > 0 else 0


def _shares_a_cache(layer: int | None, file: ModelFile) -> bool:
    shared = _header_count(file, "attention.shared_kv_layers")
    return layer is not None and shared > 0 and layer >= _header_count(file, "block_count") - shared


def _is_tied_output(tensor: Tensor, file: ModelFile) -> bool:
    is_encoder = file.metadata.get(f"{file.architecture}.attention.causal") is False
    return tensor.name == EMBEDDING and OUTPUT not in file.tensors and not is_encoder


def _reason_to_leave_out(tensor: Tensor, file: ModelFile) -> str | None:
    layer, kind = place_of(tensor.name)
    if len(tensor.shape) < 2 or min(tensor.rows, tensor.cols) < 2:
        return "a vector, such as a norm or a bias"
    if not can_dequantise(tensor.format.name):
        return f"of type {tensor.format.name}, which bankml cannot multiply"
    if _is_tied_output(tensor, file):
        return None
    if tensor.name.startswith(_ENCODERS):
        return "part of an encoder, which runs once for an input"
    for pattern, reason in _NOT_MATMULS.items():
        if re.search(pattern, kind):
            return reason
    drafting = _header_count(file, "nextn_predict_layers")
    if drafting and layer is not None and layer >= _header_count(file, "block_count") - drafting:
        return "in a layer that only drafts further tokens"
    if kind in ("attn_k", "attn_v") and _shares_a_cache(layer, file):
        return "in a layer that reads another's KV cache"
    if tensor.rows == tensor.shape[-2] or kind in _PER_HEAD:
        return None
    if not _EXPERTS.search(kind):
        return "a stack of matrices whose use is not known"
    return (
        None if _header_count(file, "expert_used_count") else "experts, with no count of those a token uses"
    )


def _job(tensor: Tensor, file: ModelFile) -> Job:
    layer, kind = place_of(OUTPUT if _is_tied_output(tensor, file) else tensor.name)
    format, rows, cols = tensor.format, tensor.rows, tensor.cols
    blocks = rows * cols // format.block_weights
    job = Job(
        0,
        Matmul(
            tensor.name,
            kind,
            layer,
            format.name,
            rows,
            cols,
            tensor.nbytes,
            blocks,
            0,
            _shares_a_cache(layer, file),
        ),
        tensor.blocks,
    )
    if _EXPERTS.search(kind) and rows > tensor.shape[-2]:
        used = min(_header_count(file, "expert_used_count"), rows // tensor.shape[-2])
        return replace(job.first_rows(used * tensor.shape[-2]), stack=Stack(used, "_down" not in kind))
    return job


def _in_running_order(jobs: list[Job]) -> Iterator[Job]:
    """Files store tensors in any order, often alphabetical."""

    def position(job: Job) -> tuple[bool, int, int, int]:
        layer = job.matmul.layer
        return layer is None, layer or 0, *_PLACES.get(job.matmul.kind, (_OTHER_STAGE, 0))

    input_number, previous = -1, None
    for index, job in enumerate(sorted(jobs, key=position)):
        stage = position(job)[2]
        source = job.matmul.layer, stage, job.matmul.cols
        if stage == _OTHER_STAGE or source != previous:
            input_number += 1
        previous = source
        yield Job(index, replace(job.matmul, input=input_number), job.blocks, job.stack)


def _notes(matmuls: Sequence[Matmul], file: ModelFile) -> Iterator[str]:
    if any(matmul.name == EMBEDDING for matmul in matmuls):
        yield "The output matrix is tied to the embedding table, which is counted once, as the output."
    if any(matmul.rows < file.tensors[matmul.name].rows for matmul in matmuls):
        used = _header_count(file, "expert_used_count")
        yield f"A token uses {used} experts in each layer, and sizes and floors count only those."
