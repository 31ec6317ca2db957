"""Pointcept's own models: reaching them, and saying what stands in for the compiled packages that they expect."""

import sys
from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import nn

COMPILED = ("spconv", "torch_scatter", "flash_attn")


def import_host() -> ModuleType:
    """`dm3d_plugin.host`. Where spconv is absent and spconv-triton is installed, Pointcept gets that in its place."""
    if find_spec("spconv") is None and find_spec("spconv_triton") is not None:
        for name in ("", ".pytorch"):
            sys.modules[f"spconv{name}"] = import_module(f"spconv_triton{name}")
    return import_module("..host", __package__)


def do_without_flash(backbone: dict[str, Any], defaults: Mapping[str, Any], device: torch.device) -> list[str]:
    """Turn off the flash attention in a backbone's config where it cannot run. Returns a note if it is off."""
    if "enable_flash" not in backbone and "enable_flash" not in defaults:
        return []
    if device.type != "cuda" or find_spec("flash_attn") is None:
        backbone["enable_flash"] = False
    uses_flash = backbone.get("enable_flash", defaults.get("enable_flash"))
    return [] if uses_flash else ["enable_flash=False: attention without flash-attn, which is slower and larger"]


def substitutes(backbone: nn.Module) -> list[str]:
    """A note for each compiled package that the backbone's code imports, and that is not the real one."""
    homes = {sys.modules[type(layer).__module__] for layer in backbone.modules()}
    imported = [value for home in homes for value in vars(home).values() if isinstance(value, ModuleType)]
    names = {module.__name__.partition(".")[0] for module in [*homes, *imported]} & sys.modules.keys()
    if not any(getattr(layer, "enable_flash", False) for layer in backbone.modules()):
        names.discard("flash_attn")
    notes = []
    if "spconv_triton" in names:
        notes.append(f"spconv-triton {sys.modules['spconv_triton'].__version__} in place of spconv")
    for name in (name for name in COMPILED if name in names and not _is_installed(name)):
        summary = (sys.modules[name].__doc__ or "it is not an installed package").partition("\n")[0]
        notes.append(f"a stand-in for {name}: {summary.rstrip('.')}")
    return notes


def _is_installed(package: str) -> bool:
    """spconv's builds are named spconv-cu120 and so on."""
    return any((each.name or "").replace("-", "_").partition("_cu")[0] == package for each in metadata.distributions())


def sparse_convolutions(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if any(c.__name__ == "SparseConvolution" for c in type(layer).__mro__)]


def prepare_sparse_inference(model: nn.Module, dtype: torch.dtype) -> None:
    """Only in training mode does spconv follow autocast, to float16, and add a bias on a CPU."""
    for layer in sparse_convolutions(model):
        if dtype != torch.float32:
            layer.half().register_forward_pre_hook(lambda _, x: (x[0].replace_feature(x[0].features.half()), *x[1:]))
        elif not layer.weight.is_cuda and layer.bias is not None:
            layer.train()
