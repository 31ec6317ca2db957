"""Reads pickles of plain arrays. Nothing that a file names is imported or called, not even NumPy's own functions."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufU]\d+", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code}")
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, dtype.value).reshape(shape, order=order)


class _Array:
    """Made empty, and filled when the pickle sets its state."""

    def __init__(self, *arguments: Any) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.value = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _filled(*arguments: Any) -> _Array:
    array = _Array()
    array.value = _from_buffer(*arguments)
    return array


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype).item(),
    "numpy.core.numeric._frombuffer": _filled,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in: Any = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return lambda *arguments: stand_in(*arguments)  # a fresh function, so that a file cannot alter the stand-in


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrap(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unwrap(item) for item in value]
    return value.value if isinstance(value, _Array) else value


def read_arrays(path: Path) -> Any:
    """Nested dicts and lists of numbers, text and read-only arrays."""
    with path.open("rb") as file:
        try:
            return _unwrap(_Unpickler(file).load())
        except Exception as error:  # a damaged pickle raises nearly anything
            refused = str(error).startswith("it holds")
            cause = f"{error}, and only arrays of numbers or text are read" if refused else "it is damaged or truncated"
            raise InputError(f"{path} cannot be read: {cause}.") from error
