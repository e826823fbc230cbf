"""Lets llama.cpp hand control back after each block of a prompt, so that a race can alternate by layer."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
from numba import types

from bankml.reference.library import function

_BLOCK_OUTPUT = tuple(b"l_out-")  # how llama.cpp's name for it starts


class Pauses:
    """An evaluation callback. llama.cpp asks it about every node, so that part is compiled."""

    def __init__(self) -> None:
        self._failure: BaseException | None = None
        self._listener: Callable[[], object] = lambda: None
        self._slot = ctypes.py_object()  # holds this object while anything listens
        self.address, self.data = _callback().address, ctypes.addressof(self._slot)

    @contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listener, self._failure, self._slot.value = listener, None, self
        try:
            yield
        finally:
            ctypes.memset(self.data, 0, ctypes.sizeof(self._slot))
        if self._failure is not None:
            raise self._failure

    def goes_on(self) -> bool:
        try:
            if self._failure is None:
                self._listener()
        except BaseException as error:  # ctypes would print it and carry on
            self._failure = error
        return self._failure is None


_goes_on = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_size_t)(
    lambda pauses: ctypes.cast(pauses, ctypes.py_object).value.goes_on()
)


@cache
def _callback() -> Any:
    name_of = function("ggml_get_name", ctypes.POINTER(ctypes.c_uint8), ctypes.c_void_p)

    @numba.cfunc(types.uint8(types.voidptr, types.uint8, types.CPointer(types.uintp)))
    def callback(tensor: Any, asking: int, slot: Any) -> int:
        if not slot[0]:
            return 0
        if not asking:
            return int(_goes_on(slot[0]))
        name, place = name_of(tensor), 0
        while place < len(_BLOCK_OUTPUT) and name[place] == _BLOCK_OUTPUT[place]:
            place += 1
        return int(place == len(_BLOCK_OUTPUT))

    return callback
