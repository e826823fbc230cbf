"""Loads the libraries in one folder and no others, and asks them what they are.

It imports no NumPy, whose C++ runtime may be older than the one that the build brings.
"""

import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from bankml.errors import BankmlError
from bankml.reference.foreign.facts import Facts, WeightType
from bankml.reference.library import FUNCTIONS, accepts_header, backend_function, build_flags, log_to
from bankml.reference.loading import file_of, sha256_of

BASE = "libggml-base.so"
_ACCELERATORS = "BLAS", "ZenDNN"
_TYPE_IDS = 1024  # forks number their types into the hundreds
_WHOLE_BLOCKS = 2**12 * 3**2 * 5 * 7  # a row that any block divides
_LINE_BYTES = 64
_P = c_void_p
# These need structures that differ between releases, or exist only in some.
_NOT_ASKED = "version", "cpu_init", "graph_plan", "graph_compute", "graph_add_node", "backend_cpu_reg"
_FUNCTIONS = {n: s for n, s in FUNCTIONS.items() if n not in _NOT_ASKED and not n.startswith("threadpool")}
_FUNCTIONS |= {
    "type_name": (c_char_p, c_int),
    "blck_size": (c_int64, c_int),
    "type_size": (c_size_t, c_int),
    "quantize_requires_imatrix": (c_bool, c_int),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_supports_buft": (c_bool, _P, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_free": (None, _P),
    "is_contiguous": (c_bool, _P),
}
_SILENT = log_to(lambda text: None)
log_errors = log_to(lambda text: os.write(2, text))


class Opaque(ctypes.Structure):
    """Stands for any large structure that is passed by value: a callee reads and writes only its own size.

    What follows that is left as it was found, and not zeroed.
    """

    _fields_ = (("words", ctypes.c_uint64 * 256),)


class Libraries:
    """`ggml` has the build's functions, named without their prefix."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._handles = folder, list[ctypes.CDLL]()
        self.open(BASE)
        # A copied library still names the folder that it was built in. One that is loaded first wins.
        for path in sorted(folder.glob("libggml-*.so")):
            if not path.name.startswith("libggml-cpu-"):
                with suppress(BankmlError):  # a GPU's may lack its driver
                    self.open(path.name)
        registry, accelerators = self._cpu_registry(), {}
        if self.has("ggml_backend_dev_by_name"):
            by_name = self.function("ggml_backend_dev_by_name", _P, c_char_p)
            accelerators = {name: device for name in _ACCELERATORS if (device := by_name(name.encode()))}
        self.accelerators: dict[str, int] = accelerators
        found = SimpleNamespace(
            backend_cpu_reg=lambda: registry,
            backend_reg_get_proc_address=self.function("ggml_backend_reg_get_proc_address", _P, _P, c_char_p),
        )
        # A back end that was loaded at run time is known only by the functions that it offers.
        self._cpu_file = file_of(backend_function(found, "ggml_backend_get_features", _P, _P))
        self._handles.append(ctypes.CDLL(str(self._cpu_file)))
        functions = {name: self.function(f"ggml_{name}", *types) for name, types in _FUNCTIONS.items()}
        self.ggml = SimpleNamespace(**functions | vars(found))
        self.ggml.log_set(log_errors, None)
        self.ggml.backend_free(self.ggml.backend_dev_init(self.ggml.backend_reg_dev_get(registry, 0), None))
        self._pools: dict[int, int] = {}

    def open(self, name: str) -> None:
        try:
            self._handles.append(ctypes.CDLL(str(self._folder / name)))
        except OSError as error:
            raise BankmlError(f"{name} does not load ({error})") from error

    def has(self, name: str) -> bool:
        return any(hasattr(handle, name) for handle in self._handles)

    def function(self, name: str, *signature: Any) -> Any:
        """`signature` is the result, then the arguments."""
        for handle in self._handles:
            if hasattr(handle, name):
                return ctypes.CFUNCTYPE(*signature)((name, handle))
        raise BankmlError(f"it lacks the function {name}")

    def threadpool(self, threads: int) -> int:
        """At ggml's defaults, as llama-bench makes it."""
        if threads not in self._pools:
            parameters = self.function("ggml_threadpool_params_default", Opaque, c_int)(threads)
            new = backend_function(self.ggml, "ggml_threadpool_new", _P, POINTER(Opaque))
            self._pools[threads] = new(parameters)
        return self._pools[threads]

    def facts(self) -> Facts:
        def said(name: str) -> str | None:
            text = self.has(name) and self.function(name, c_char_p)().decode(errors="replace")
            return text if text and text != "unknown" else None

        compiler = re.findall(rb"(?:GCC: \([ -~]*\)|clang version) [\d.]+", self._cpu_file.read_bytes())
        return Facts(
            libraries={path.name.partition(".so")[0]: sha256_of(path) for path in self._files()},
            version=said("ggml_version"),
            commit=said("ggml_commit"),
            compiler=compiler[-1].decode().replace(":", "", 1) if compiler else None,
            flags=build_flags(self.ggml),
            accelerators=tuple(self.accelerators),
            types=tuple(self._weight_types()),
        )

    def _cpu_registry(self) -> int:
        if (self._folder / "libggml.so").exists():
            self.open("libggml.so")
            by_name = self.function("ggml_backend_reg_by_name", _P, c_char_p)
            if not by_name(b"CPU"):
                self.function("ggml_backend_load_all_from_path", None, c_char_p)(os.fsencode(self._folder))
            if registry := by_name(b"CPU"):
                return int(registry)
        elif self.has("ggml_backend_cpu_reg"):
            return int(self.function("ggml_backend_cpu_reg", _P)())
        if (self._folder / "libggml-cpu.so").exists():
            self.open("libggml-cpu.so")  # says why it did not load
        raise BankmlError("it has no CPU back end that runs here; build the targets ggml and ggml-cpu")

    def _files(self) -> list[Path]:
        """Refuses a build that would run, in part, from another folder."""
        own = {path.resolve() for path in self._folder.glob("lib*.so*")}
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        mapped = {Path(os.fsdecode(line.split(maxsplit=5)[-1])) for line in lines}
        files = sorted(path for path in mapped if path.name.startswith(("libggml", "libllama")))
        if strangers := [path for path in files if path not in own]:
            raise BankmlError(f"it would run {strangers[0]}, which is not in its folder; copy that there too")
        return [path for path in files if "ggml-cpu" not in path.name or path == self._cpu_file]

    def _weight_types(self) -> Iterator[WeightType]:
        ggml = self.ggml
        known = [type_id for type_id in range(_TYPE_IDS) if self._is_type(type_id)]
        for type_id in known:
            traits, cpu = ggml.get_type_traits(type_id).contents, ggml.get_type_traits_cpu(type_id).contents
            layout = ggml.blck_size(type_id), ggml.type_size(type_id)
            if (traits.block_weights, traits.block_bytes) != layout or cpu.vec_dot_type not in known:
                raise BankmlError("its ggml_type_traits are laid out in a way that bankml does not know")
            if code := ctypes.cast(cpu.vec_dot, _P).value:
                name, activations = (ggml.type_name(n).decode().upper() for n in (type_id, cpu.vec_dot_type))
                yield WeightType(name, type_id, *layout, activations, code % _LINE_BYTES)

    def _is_type(self, type_id: int) -> bool:
        """No function gives the number of types, and those that take one do not check it. The loader does."""
        header = struct.pack("<4sIQQQcIQIQ", b"GGUF", 3, 1, 0, 1, b"t", 1, _WHOLE_BLOCKS, type_id, 0)
        with os.fdopen(os.memfd_create("gguf"), "wb", 0) as file:
            file.write(header.ljust(256, b"\0"))
            self.ggml.log_set(_SILENT, None)
            is_read = accepts_header(self.function, f"/proc/self/fd/{file.fileno()}")
            self.ggml.log_set(log_errors, None)
        return is_read
