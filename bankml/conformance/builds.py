"""Is a ggml build's matmul right? It is held to float64, on every path that it has for a type."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from bankml.conformance.result import wrong_outputs
from bankml.gguf import can_dequantise, dequantise, format_named
from bankml.gguf.formats import FORMATS_BY_ID, record_of
from bankml.matmul.conformance_cases import LONGEST_ROW, Case, cases, random_blocks
from bankml.matmul.conformance_oracle import expected_product
from bankml.reference.foreign.build import Build
from bankml.reference.foreign.facts import WeightType
from bankml.reference.foreign.matmuls import Product
from bankml_kernels.activations import FLOAT32, Q8

_TILE_ROWS = 32  # ggml repacks a matrix only if it is whole tiles, and this is a multiple of them all
_LARGE_BATCH = 67  # enough for the tiled kernels, with tokens left over
_SAMPLED_ROWS, _SAMPLED_TOKENS = 96, 24  # of a large product
_POOL_SHAPE = 128, 4096  # far more than a branch predictor can learn, and some quantisers are slow
_WEIGHT_SIZE = 0.03
_SPANS = {"Q8_0": 32, "Q8_1": 32, "Q8_K": 256}
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_BF16_EXPONENT = 0x7F80
_NEAR_A_TIE = 1e-4  # of a code: builds reach it by different float32 steps, and round halves differently
_LARGEST_HALF = float(np.finfo(np.float16).max)
_Places = tuple[np.ndarray | slice, ...]
_ALL = (slice(None),)


def is_known(kind: WeightType) -> bool:
    """Whether bankml has its own dequantiser for it, which owes nothing to the build."""
    known = (
        f
        for f in FORMATS_BY_ID.values()
        if (f.name, f.block_weights, f.block_bytes) == (kind.name, *kind.layout)
    )
    return any(can_dequantise(format) and record_of(format) for format in known)


def is_loose(build: Build, kind: WeightType) -> bool:
    """Then its rounding cannot be followed, and errors the size of 8-bit activations' are allowed."""
    sums_in_halves = kind.name == "F16" and "FP16_VA" in build.facts.flags
    return sums_in_halves or kind.activations not in (*_SPANS, *_FLOATS)


def pool_of(build: Build, kind: WeightType) -> np.ndarray:
    """Blocks to make matrices of: random ones, or for a type that only the build knows, its quantiser's."""
    (rows, cols), rng = _POOL_SHAPE, np.random.default_rng(0)
    blocks = -(-cols // kind.block_weights)
    if is_known(kind):
        return random_blocks(format_named(kind.name), rows, blocks, rng)
    values = rng.normal(0, _WEIGHT_SIZE, (rows, blocks * kind.block_weights))
    return np.asarray(build.ask("quantise", values.astype(np.float32), kind.name))


def from_pool(pool: np.ndarray, kind: WeightType, rows: int, cols: int) -> np.ndarray:
    # Without the last block, the rows of most shapes do not repeat for a long way.
    blocks = pool.reshape(-1)[: -kind.block_bytes]
    return np.resize(blocks, (rows, cols // kind.block_weights * kind.block_bytes))


@dataclass(frozen=True)
class Findings:
    """The dictionaries are by a build's name."""

    products: int  # of each build
    same_products: int  # in which all have the same bits
    paths: dict[str, tuple[str, ...]]
    failures: dict[str, tuple[str, ...]]  # of those that have any


def check_builds(builds: Sequence[Build], format: str, pool: np.ndarray, large: Iterable[Case]) -> Findings:
    """The builds lay the type out alike. Of each `large` case, a sample of the outputs is checked."""
    kinds = [kind for build in builds if (kind := build.facts.type_named(format))]
    paths, failures, same = defaultdict(set), defaultdict[str, list[str]](list), list[bool]()

    def multiplied(case: Case) -> list[tuple[np.ndarray, str]]:
        return [build.ask("multiply", Product(format, case.blocks, case.x)) for build in builds]

    def oracles_of(case: Case) -> list[_Oracle]:
        return [_Oracle(build, kind, case) for build, kind in zip(builds, kinds, strict=True)]

    def judge(
        name: str, results: list[tuple[np.ndarray, str]], oracles: list[_Oracle], own: _Places, base: _Places
    ) -> None:
        judged: dict[bytes, list[str]] = {}
        for build, oracle, (out, path) in zip(builds, oracles, results, strict=True):
            bits = np.where(np.isnan(out), np.float32(np.nan), out).tobytes()
            # A type that only the builds know means what each one's own dequantiser says.
            if bits not in judged or not is_known(kinds[0]):
                judged[bits] = oracle.problems(out[own], base)
            paths[build.name].add(path)
            failures[build.name] += [f"{path} path, {name}: {problem}" for problem in judged[bits]]
        same.append(len(judged) == 1)

    is_plain = not is_known(kinds[0]) or any(map(is_loose, builds, kinds))
    for base in _plain_cases(kinds[0], pool) if is_plain else _known_cases(kinds):
        oracles = oracles_of(base)
        for case, tokens, rows in _variants(base):
            judge(case.name, multiplied(case), oracles, _ALL, np.ix_(tokens, rows))
    for case in large:
        results = multiplied(case)
        tokens, rows = _sample([out for out, _ in results])
        oracles = oracles_of(Case(case.name, case.blocks[rows], case.x[tokens]))
        judge(f"a sample of {case.name}", results, oracles, np.ix_(tokens, rows), _ALL)
    return Findings(
        len(same),
        sum(same),
        {name: tuple(sorted(own)) for name, own in paths.items()},
        {name: tuple(own) for name, own in failures.items() if own},
    )


def _variants(base: Case) -> Iterator[tuple[Case, np.ndarray, np.ndarray]]:
    """ggml chooses a path by the number of tokens and of rows, so these repeat a case's own."""
    tokens, rows = len(base.x), len(base.blocks)
    batches = dict.fromkeys([tokens, max(tokens, _LARGE_BATCH) if tokens > 1 else 1])
    for count, height in product(batches, dict.fromkeys([rows, rows + -rows % _TILE_ROWS])):
        own_tokens, own_rows = np.arange(count) % tokens, np.arange(height) % rows
        name = base.name + f", as {height} rows by {count} tokens" * ((count, height) != (tokens, rows))
        yield Case(name, base.blocks[own_rows], base.x[own_tokens]), own_tokens, own_rows


def _sample(outs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Tokens and rows: the ends, some at random, and those where the builds differ most or are not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.nan_to_num(np.abs(outs[0] - outs[-1]), nan=np.inf, posinf=np.inf)
    rng, sample = np.random.default_rng(0), []
    for worst, most in (gaps.max(axis=1), _SAMPLED_TOKENS), (gaps.max(axis=0), _SAMPLED_ROWS):
        drawn = rng.integers(len(worst), size=most // 2)
        sample.append(np.unique([0, len(worst) - 1, *drawn, *np.argsort(worst)[-most // 2 :]]))
    return sample


def _known_cases(kinds: Sequence[WeightType]) -> Iterator[Case]:
    """ggml keeps F16 activations, and Q8_1's sums, in halves. Inputs that overflow those are skipped."""
    format, rng = format_named(kinds[0].name), np.random.default_rng(0)
    most = min(_LARGEST_HALF / {"F16": 1, "Q8_1": 32}.get(kind.activations, 1e-30) for kind in kinds)
    for case in (case for case in cases(format.name, _TILE_ROWS) if np.abs(case.x).max() <= most):
        if format.name == "BF16":  # the CPU's own BF16 instructions take a subnormal for zero
            bits = case.blocks.view(np.uint16)
            case = replace(case, blocks=np.where(bits & _BF16_EXPONENT, bits, 0).view(np.uint8))
        yield case
    for tokens in 1, 3, 4, 8, 16, 33, 130:
        blocks = random_blocks(format, 256, 1024 // format.block_weights, rng)
        yield Case(
            f"256 rows, 1024 columns, {tokens} tokens",
            blocks,
            rng.standard_normal((tokens, 1024), np.float32),
        )


def _plain_cases(kind: WeightType, pool: np.ndarray) -> Iterator[Case]:
    """Only its quantiser knows which bytes are blocks."""
    rng = np.random.default_rng(0)
    for (rows, cols), tokens in product([(1, 256), (37, 768), (256, 1024), (33, LONGEST_ROW)], (1, 2, 13)):
        cols += -cols % kind.block_weights
        blocks, x = from_pool(pool, kind, rows, cols), rng.standard_normal((tokens, cols), np.float32)
        name = f"{rows} rows, {cols} columns, {tokens} tokens"
        yield Case(name, blocks, x)
        yield Case(f"one sign, {name}", blocks, np.abs(x))
        yield Case(f"zero input, {name}", blocks, np.zeros_like(x))


class _Oracle:
    """A build's paths round activations differently: BLAS does not round them at all. Any one way will do."""

    def __init__(self, build: Build, kind: WeightType, case: Case) -> None:
        self._build, self._kind, self._case = build, kind, case
        self._bounds, self._weights = cache(self._bounds_for), cache(self._dequantised)
        coded = [scheme for scheme, span in _SPANS.items() if case.x.shape[1] % span == 0]
        self._schemes = [*dict.fromkeys([kind.activations, "F32", *coded * (kind.block_weights > 1)])]

    def problems(self, out: np.ndarray, places: _Places) -> list[str]:
        found: list[list[str]] = []
        for scheme in self._schemes:
            expected, bound = (each[places] for each in self._bounds(scheme))
            with np.errstate(invalid="ignore"):
                shares = np.nan_to_num(np.abs(out - expected) / bound, nan=np.inf, posinf=np.inf)
            # A model's weights may hold a NaN.
            out_kept, shares = (np.where(np.isfinite(expected), each, 0) for each in (out, shares))
            at = np.unravel_index(shares.argmax(), shares.shape)
            values = f" on rounding ({out[at]:.7g}, where float64 gives {expected[at]:.7g})"
            problems = wrong_outputs(out_kept, shares, ("token", "row"))
            found.append([text + values * text.endswith("bound") for text in problems])
            if not found[-1]:
                return []
        return found[0]

    def _dequantised(self) -> np.ndarray:
        blocks, name = self._case.blocks, self._kind.name
        return (
            dequantise(blocks, name) if is_known(self._kind) else self._build.ask("dequantise", blocks, name)
        )

    def _bounds_for(self, scheme: str) -> tuple[np.ndarray, np.ndarray]:
        x, kind, loose = self._case.x, self._kind, is_loose(self._build, self._kind)
        weights = self._case.blocks, kind.name
        if not is_known(kind):
            weights = self._weights().view(np.uint8), "F32"
        if loose or scheme not in _SPANS:
            rounded = x if loose else x.astype(_FLOATS[scheme]).astype(np.float32)
            expected, bound = expected_product(*weights, rounded, FLOAT32)
            if loose:  # seven standard deviations of rounding each token to 8 bits
                steps = np.abs(x).max(axis=1, keepdims=True) / 127
                bound = bound + 2 * steps * np.linalg.norm(self._weights(), axis=1)
            return expected, bound
        expected, bound = expected_product(*weights, x, replace(Q8, scheme=scheme))
        runs = np.abs(x.astype(np.float64)).reshape(-1, _SPANS[scheme])
        steps = runs.max(axis=1, keepdims=True) / 127
        codes = np.divide(runs, steps, out=np.zeros_like(runs), where=steps > 0)
        is_tied = np.abs(codes % 1 - 0.5) < _NEAR_A_TIE
        slack = is_tied * steps
        if scheme == "Q8_1":  # a block's sum is rounded to a half, which only a known type's oracle follows
            slack = slack + runs * 2.0**-10 * (is_tied.any(axis=1, keepdims=True) | (not is_known(kind)))
        return expected, bound + slack.reshape(x.shape) @ np.abs(self._weights().astype(np.float64)).T
