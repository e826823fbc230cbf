"""The matrices that each build multiplies: a model's own, or common shapes of any type."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from bankml.bench.ab.records import Part
from bankml.bench.matmuls import WHOLE_TILES
from bankml.bench.workload import Job, of_format
from bankml.conformance.builds import from_pool
from bankml.reference.foreign.facts import WeightType
from bankml.reference.foreign.matmuls import Product

_COMMON_SHAPES = {"attn_q": (2048, 2048), "ffn_up": (6144, 2048), "ffn_down": (2048, 6144)}  # of a 1.7B model
_MOST_PRODUCTS = 2**32  # in one matmul, for each thread: about a tenth of a second


@dataclass(frozen=True)
class Workload:
    """How much each race takes. Without `jobs`, it is common shapes."""

    jobs: Sequence[Job]
    batches: Sequence[int]
    threads: int
    nbytes: int
    weights: int
    in_cache: bool


@dataclass(frozen=True)
class Group:
    """All the matrices of one kind and shape."""

    kind: str
    format: str
    cols: int
    matrices: Sequence[np.ndarray]  # uint8 (rows, row_bytes)

    @property
    def rows(self) -> int:
        return len(self.matrices[0])


def model_groups(jobs: Sequence[Job], format: str) -> list[Group]:
    found = defaultdict(list)
    for job in of_format(jobs, format):
        found[job.matmul.kind, job.matmul.rows, job.matmul.cols].append(job.blocks)
    return [Group(kind, format, cols, matrices) for (kind, _, cols), matrices in found.items()]


def common_groups(kind: WeightType, pool: np.ndarray, block_weights: int) -> list[Group]:
    """Rows are lengthened to a multiple of `block_weights`."""
    shapes = {name: (rows, cols + -cols % block_weights) for name, (rows, cols) in _COMMON_SHAPES.items()}
    return [
        Group(name, kind.name, shape[1], [from_pool(pool, kind, *shape)]) for name, shape in shapes.items()
    ]


def for_batch(groups: Sequence[Group], batch: int) -> list[Group]:
    """A prompt needs the output matrix for its last token only."""
    return [group for group in groups if batch == 1 or group.kind != "output"]


def parts_of(groups: Sequence[Group], batch: int, load: Workload) -> Iterator[Part]:
    """Enough of each group for the bytes or weights of `load`. A batch takes longer, and so takes fewer."""
    held = [matrix.nbytes for group in groups for matrix in group.matrices]
    count = sum(len(group.matrices) * group.rows * group.cols for group in groups)
    share = min(load.nbytes / sum(held) / batch, load.weights / count / batch, 1 if load.jobs else math.inf)
    for group in groups:
        most = max(1, _MOST_PRODUCTS * load.threads // batch // group.cols // WHOLE_TILES) * WHOLE_TILES
        # What is left over decides whether ggml repacks a matrix.
        rows = min(group.rows, most + group.rows % WHOLE_TILES)
        matrices, every = math.ceil(share * len(group.matrices)), group.rows * len(group.matrices)
        yield Part(group.kind, group.rows, group.cols, matrices, rows, every)


def products_of(group: Group, part: Part, batch: int) -> list[Product]:
    """A matrix that repeats is one array, which is sent once and then copied."""
    x = np.random.default_rng(part.cols).standard_normal((batch, part.cols), np.float32)
    distinct = [np.asarray(matrix[: part.timed_rows]) for matrix in group.matrices[: part.matrices]]
    return [Product(group.format, blocks, x) for blocks in islice(cycle(distinct), part.matrices)]
