"""bankml's engine and llama.cpp behind one interface, so that a race makes both do the same work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from bankml.bench.baselines import ggml_turn, ggml_waker
from bankml.bench.contenders import gpu_shares, names_by_kind, wake_our_threads
from bankml.bench.kernel_sets import KernelSet
from bankml.bench.records import GGML
from bankml.bench.workload import Job
from bankml.engine import Session
from bankml.matmul.threads import Threads
from bankml.model.binding import BoundModel, bind
from bankml.model.choice import overrides_of
from bankml.model.decoder import Decoder
from bankml.reference.library import build_info
from bankml.reference.llama import LlamaCpp
from bankml.timing import Contender
from bankml_kernels.matmul import w4a32

LLAMA_CPP = "llama.cpp"
_NOISE_VALUES = 65521  # a prime, so that no two cells of a cache get the same values for a long way


@dataclass(frozen=True, kw_only=True)
class ModelContender(Contender):
    """Its pass decodes one token, until a section gives it another."""

    session: Session | LlamaCpp  # `feed`, `rewind` and `reset` mean the same on both
    fill: Callable[[int], None]  # leaves this many tokens in the KV cache, with random keys and values
    repacking_bytes: int = 0  # what a token reads beyond the file's weights
    coarse: bool = False  # some kernel rounds activations far more than ggml does, by design


def bound_models(decoder: Decoder, kernel_sets: Sequence[KernelSet], threads: int) -> list[BoundModel]:
    """Each shares the weights that the one before it has packed in the same way."""
    kinds, models = {site.kind for site in decoder.sites}, list[BoundModel]()
    for side in kernel_sets:
        request = {kind: kernel for kind, kernel in (side.kernels | side.ops).items() if kind in kinds}
        previous = models[-1] if models and models[-1].decoder is decoder else None
        models.append(side.bound or bind(decoder, overrides_of(request, {}), threads, previous))
    return models


def our_model(
    label: str, model: BoundModel, context: int, threads: Threads, jobs: Sequence[Job]
) -> ModelContender:
    session = Session(model, context, threads)
    layers = {tensor.name: model.layers[site] for site, tensor in model.decoder.matrices.items()}
    packed = sum(layer.nbytes for layer in model.layers.values())
    return ModelContender(
        label=label,
        run=lambda _: session.feed([0]),
        warm_up=wake_our_threads,
        kernels=names_by_kind((site.kind, kernel.name) for site, kernel in model.kernels.items()),
        session=session,
        fill=partial(session.fill, halves=_noise()),
        repacking_bytes=packed - sum(map(model.decoder.read_bytes, model.decoder.matrices.values())),
        gpu_shares=gpu_shares([layers[job.matmul.name] for job in jobs]),
        coarse=any(layer.kernel.activations.scheme == w4a32.SCHEME for layer in layers.values()),
    )


def llama_model(llama: LlamaCpp, threads: Threads) -> ModelContender:
    llama.rewind(0)
    llama.use_threads(threads.decode, threads.prefill)
    return ModelContender(
        label=LLAMA_CPP,
        run=lambda _: llama.feed([0]),
        warm_up=ggml_waker(),
        turn=ggml_turn,
        role=GGML,
        kernels={
            "build": f"{build_info().name}, at its defaults"
            + f" but for a {llama.kv} KV cache" * (llama.kv != "F16")
        },
        session=llama,
        fill=partial(llama.fill, halves=_noise()),
    )


@cache
def _noise() -> np.ndarray:
    """f16 bits. Zeros would not do: pages that were never written are all one page, which stays in cache."""
    return np.random.default_rng(0).standard_normal(_NOISE_VALUES).astype(np.float16).view(np.uint16)
