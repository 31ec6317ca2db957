"""The choice between the Triton kernels and PyTorch, made by `DM3D_BACKEND=auto|triton|torch`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ..errors import InputError

BACKENDS = ("auto", "triton", "torch")
_overrides: list[str] = []
_rejections: dict[str, str] = {}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Override `DM3D_BACKEND` inside the block. Compiled code keeps the back end that it was compiled with."""
    _overrides.append(name)
    try:
        yield
    finally:
        _overrides.pop()


def requested_backend() -> str:
    name = _overrides[-1] if _overrides else os.environ.get("DM3D_BACKEND") or "auto"
    if name not in BACKENDS:
        raise InputError(f"DM3D_BACKEND is {name!r}; choose one of {', '.join(BACKENDS)}.")
    return name


def reject_kernels(device: torch.device, reason: str) -> None:
    """From now on, this process takes the kernels to be unusable on the device."""
    _rejections[str(device)] = reason


@cache
def triton_obstacle(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why the kernels cannot run on this device in this type, or None if they can."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"they need a CUDA device, and the tensors are on {device.type}"
    try:
        from . import kernels

        kernels.try_launch(device, dtype)
    except Exception as error:  # Triton missing, a card that it does not know, no C compiler for its launcher, ...
        return f"{type(error).__name__}: {error}"
    return None


@cache
def _warn_of_slow_path(obstacle: str) -> None:
    warnings.warn(f"DM3D takes the slow PyTorch path: the Triton kernels cannot run ({obstacle}).", stacklevel=2)


def _kernels_chosen(device_name: str, dtype: torch.dtype = torch.float32) -> bool:
    device, name = torch.device(device_name), requested_backend()
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return False
    obstacle = _rejections.get(device_name) or triton_obstacle(device, dtype)
    if obstacle and name == "triton":
        raise InputError(f"DM3D_BACKEND is triton, but the kernels cannot run ({obstacle}).")
    if obstacle:
        _warn_of_slow_path(obstacle)
    return obstacle is None


# What torch.compiler.assume_constant_result sets; calling it would import the compiler, which takes a second.
_kernels_chosen._dynamo_marked_constant = True  # type: ignore[attr-defined]


def use_kernels(tensor: Tensor) -> bool:
    """Whether an operator on this tensor should call its kernel, under `torch.ops.dm3d`."""
    probed = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32  # Older cards lack only bfloat16.
    return tensor.dtype != torch.float64 and _kernels_chosen(str(tensor.device), probed)


def use_cpu_loops(tensor: Tensor) -> bool:
    """Whether an operator on this tensor should call its loop in `ops.cpu`, which needs real values in memory.

    Compilers, tracers and dispatch modes such as `FlopCounterMode` cannot see into a loop, so they get PyTorch's form.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32


def describe_backend(device: torch.device | str) -> str:
    if _kernels_chosen(str(device)):
        return "Triton kernels"
    return "Numba loops and PyTorch operators" if torch.device(device).type == "cpu" else "PyTorch operators"


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast_down(tensor: Tensor) -> Tensor:
    """Cast to the type of the enclosing autocast, if any: once, rather than in each layer that reads the tensor."""
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
