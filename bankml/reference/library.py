"""Declares the parts of ggml's C interface that bankml calls, and describes its build."""

import ctypes
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any

from bankml.errors import BankmlError
from bankml.reference.loading import INSTALL_COMMAND, PINNED_VERSION, build

MAX_THREADS = 512  # GGML_MAX_N_THREADS
_LOG_LEVEL_WARN, _LOG_LEVEL_ERROR = 3, 4
_LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_CONVERT_ROW = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
NO_DEVICES = (c_void_p * 1)()  # a list that ends at once

# LLVM's name for an instruction set, and the flag that a ggml built to use it reports.
_FLAG_OF_FEATURE = {
    "ssse3": "SSSE3",
    "avx": "AVX",
    "avx2": "AVX2",
    "f16c": "F16C",
    "fma": "FMA",
    "bmi2": "BMI2",
    "avxvnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vbmi": "AVX512_VBMI",
    "avx512vnni": "AVX512_VNNI",
    "avx512bf16": "AVX512_BF16",
    "amx-int8": "AMX_INT8",
    "neon": "NEON",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Tensor(ctypes.Structure):
    """The first fields of ggml_tensor: lengths and byte strides, innermost first."""

    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("lengths", c_int64 * 4), ("strides", c_size_t * 4)),
        *(("op", c_int), ("op_parameters", c_int * 16), ("flags", c_int), ("sources", c_void_p * 10)),
        *(("view_source", c_void_p), ("view_offset", c_size_t), ("data", c_void_p)),
    )


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_weights", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", _CONVERT_ROW),
    )


class CpuTypeTraits(ctypes.Structure):
    _fields_ = (("from_float", _CONVERT_ROW), ("vec_dot", c_void_p), ("vec_dot_type", c_int))


class Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("n_threads", c_int),
        ("threadpool", c_void_p),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("use_ref", c_bool),
    )


class ThreadpoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * MAX_THREADS),
        ("n_threads", c_int),
        ("priority", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


class _HeaderParameters(ctypes.Structure):
    """gguf_init_params."""

    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_P = c_void_p
# Name without the ggml_ prefix: result, then arguments.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, _P, _P),
    "init": (_P, InitParams),
    "free": (None, _P),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "get_type_traits": (POINTER(TypeTraits), c_int),
    "new_tensor": (_P, _P, c_int, c_int, _P),
    "get_name": (c_char_p, _P),
    "op_desc": (c_char_p, _P),
    "get_data": (_P, _P),
    "nbytes": (c_size_t, _P),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "graph_n_nodes": (c_int, _P),
    "graph_node": (_P, _P, c_int),
    "graph_add_node": (None, _P, _P),
    "threadpool_params_default": (ThreadpoolParams, c_int),
    "backend_cpu_buffer_type": (_P,),
    "backend_buft_name": (c_char_p, _P),
    "backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_get_size": (c_size_t, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "cpu_init": (None,),
    "backend_cpu_reg": (_P,),
    "get_type_traits_cpu": (POINTER(CpuTypeTraits), c_int),
    "threadpool_new": (_P, POINTER(ThreadpoolParams)),
    "threadpool_pause": (None, _P),
    "graph_plan": (Plan, _P, c_int, _P),
    "graph_compute": (c_int, _P, POINTER(Plan)),
}


@dataclass(frozen=True)
class GgmlType:
    name: str
    type_id: int
    block_weights: int
    block_bytes: int


@dataclass(frozen=True)
class BuildInfo:
    version: str  # of llama-cpp-python
    ggml_version: str
    flags: tuple[str, ...]
    invalid_reasons: tuple[str, ...]  # why this build is not a fair baseline here
    libraries: dict[str, str]  # the sha256 of each file that runs
    custom: bool  # they are from LLAMA_CPP_LIB_PATH, and not llama-cpp-python's own

    @property
    def name(self) -> str:
        if not self.custom:
            return f"llama-cpp-python {self.version}"
        hashes = ", ".join(f"{name} {self.libraries[name][:12]}" for name in ("libllama", "libggml-cpu"))
        return f"a custom build ({hashes})"


def available() -> bool:
    """Whether llama-cpp-python is installed. An installation that does not load raises from `load`."""
    return importlib.util.find_spec("llama_cpp") is not None


def log_to(write: Callable[[bytes], object], levels: tuple[int, ...] = (_LOG_LEVEL_ERROR,)) -> Any:
    """A ggml_log_callback, which must be kept alive for as long as it is set."""
    return _LogCallback(lambda level, text, _: level in levels and write(text))


# By default ggml prints a line for every tensor that it repacks.
_log_problems = log_to(
    lambda text: sys.stderr.write(text.decode(errors="replace")), (_LOG_LEVEL_WARN, _LOG_LEVEL_ERROR)
)


def function(name: str, *signature: Any) -> Any:
    """Any C function of llama.cpp or its ggml. `signature` is the result, then the arguments."""
    try:
        return ctypes.CFUNCTYPE(*signature)((name, build().library))
    except AttributeError as error:
        raise BankmlError(
            f"this ggml lacks {name}; install the pinned one with: {INSTALL_COMMAND}"
        ) from error


@cache
def load() -> SimpleNamespace:
    """ggml's functions, named without their prefix."""
    ggml = SimpleNamespace(**{name: function(f"ggml_{name}", *types) for name, types in FUNCTIONS.items()})
    ggml.log_set(_log_problems, None)
    ggml.cpu_init()
    return ggml


def accepts_header(find: Callable[..., Any], path: str | os.PathLike[str]) -> bool:
    """Whether a build's GGUF reader does. `find` is that build's `function`."""
    read = find("gguf_init_from_file", _P, c_char_p, _HeaderParameters)
    if context := read(os.fsencode(path), _HeaderParameters(True, None)):
        find("gguf_free", None, _P)(context)
    return bool(context)


def backend_function(ggml: SimpleNamespace, name: str, *signature: Any, of: int | None = None) -> Any:
    """A function that a back end offers through its registry rather than as a symbol; by default the CPU."""
    if not (address := ggml.backend_reg_get_proc_address(of or ggml.backend_cpu_reg(), name.encode())):
        raise BankmlError(f"its back end does not offer {name}")
    return ctypes.CFUNCTYPE(*signature)(address)


def build_flags(ggml: SimpleNamespace) -> tuple[str, ...]:
    """The instruction sets and options that the CPU back end was compiled with."""
    features = backend_function(ggml, "ggml_backend_get_features", POINTER(_Feature), _P)
    listed = features(ggml.backend_cpu_reg())
    return tuple(name.decode() for name in takewhile(bool, (listed[place].name for place in count())))


def build_info() -> BuildInfo:
    from llvmlite.binding import get_host_cpu_features

    from bankml_kernels.runtime.cpu import target_features

    ggml, loaded = load(), build()
    loaded.require_current()
    flags = build_flags(ggml)
    version = importlib.metadata.version("llama-cpp-python")
    host = set(target_features())  # on ARM, LLVM's own list is short or absent
    with suppress(RuntimeError):
        host |= {feature for feature, present in get_host_cpu_features().items() if present}
    libraries = {f"lib{name}": sha256 for name, sha256 in loaded.sha256.items()}
    reasons = unfairness(version, set(flags), host)
    return BuildInfo(version, ggml.version().decode(), flags, reasons, libraries, loaded.custom)


def unfairness(version: str, flags: set[str], cpu_features: set[str]) -> tuple[str, ...]:
    """Why a build with these flags would be a weaker baseline than llama.cpp can be on this CPU."""
    reasons = []
    if version != PINNED_VERSION:
        reasons.append(f"llama-cpp-python is {version}, not the pinned {PINNED_VERSION}")
    lacking = [flag for name, flag in _FLAG_OF_FEATURE.items() if name in cpu_features and flag not in flags]
    if lacking:
        reasons.append(f"ggml was built without {', '.join(lacking)}, which this CPU has")
    if "REPACK" not in flags:
        reasons.append("ggml was built without its repacked weight layouts")
    return tuple(reasons)
