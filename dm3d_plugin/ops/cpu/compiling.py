"""How the loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(loop: Callable[..., Any]) -> Any:
    """A loop that runs without the GIL. It is cached on disk, if Numba finds a folder that it can write to."""
    try:
        return numba.njit(loop, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return numba.njit(loop, nogil=True, error_model="numpy")


def inlined(helper: Callable[..., Any]) -> Any:
    """A part of other loops, which Python cannot call."""
    no_wrappers: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # which are slow to compile
    return numba.njit(helper, forceinline=True, error_model="numpy", **no_wrappers)
