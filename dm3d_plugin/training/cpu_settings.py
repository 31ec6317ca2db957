"""Settings of the C library and of torch that make a CPU step faster."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc returns a step's tensors to the system, and faulting them in again takes a fifth of the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes


@contextmanager
def onednn_products() -> Iterator[None]:
    """Give float32 matrix products to oneDNN, which on AMD's processors is twice as fast as MKL.

    torch does that only at "medium" precision. oneDNN then keeps a plan for each shape, so the shapes must repeat.
    """
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@cache
def onednn_keeps_float32() -> bool:
    """Not on a processor with matrix units, where "medium" rounds to bfloat16. That is too coarse for positions."""
    values = torch.full((256, 256), 1 + 2**-12, dtype=torch.float32)
    with onednn_products():
        return torch.equal(values @ torch.eye(256, dtype=torch.float32), values)
