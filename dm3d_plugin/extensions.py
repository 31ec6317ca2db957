"""Decorators that add your own parts, under names that configs can use. docs/extending.md describes each kind."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from .data.augment import AUGMENTATIONS
from .data.readers import READERS
from .errors import InputError
from .models.block import BLOCKS, MIXERS
from .models.criteria import LOSSES
from .models.decoder import DECODERS
from .models.fusion import FUSIONS
from .models.reordering import REORDERINGS
from .models.resampling import RESAMPLINGS
from .ops.ordering import CURVES, SAMPLING_ORDER

Part = TypeVar("Part", bound=Callable[..., Any])
listeners: list[Callable[[], None]] = []  # called after each addition; the host copies parts to Pointcept's registries
_added: dict[tuple[str, str], str] = {}  # the module that each kind and name came from


def _add(kind: str, table: dict[str, Any], name: str, in_weights: bool = True) -> Callable[[Part], Part]:
    """A weights file may name only parts in lower case, which Pointcept's models, some of which run code, never are."""
    if not isinstance(name, str):
        raise InputError(f'register_{kind} takes a name: write @register_{kind}("my_{kind}").')
    if not re.fullmatch(r"[a-z][a-z0-9_]*" if in_weights else r"[A-Za-z]\w*", name):
        case = "lower-case " * in_weights
        raise InputError(f"{name!r} cannot name a part. Use {case}letters, digits and _, with a letter first.")

    def add(part: Part) -> Part:
        module = getattr(part, "__module__", "")
        is_taken = name in table or (table is CURVES and name == SAMPLING_ORDER)
        if is_taken and _added.get((kind, name)) != module:  # A module may run again, as in a notebook.
            raise InputError(f"The {kind} {name!r} exists already, in {_added.get((kind, name), 'DM3D')}.")
        table[name], _added[kind, name] = part, module
        for listener in listeners:
            listener()
        return part

    return add


def register_order(name: str) -> Callable[[Part], Part]:
    """Add a function from integer cells [N, 3] to int64 sort keys [N], for either backbone's `order`."""
    return _add("order", CURVES, name)


def register_mixer(name: str) -> Callable[[Part], Part]:
    """Add a module that is called as `mixer(h, geometry)`, from [T, C] to [T, C], for a block's `mixer`."""
    return _add("mixer", MIXERS, name)


def register_block(name: str) -> Callable[[Part], Part]:
    """Add a module that is called as `block(x, geometry, position=None)`, for a backbone's `block=dict(type=name)`."""
    return _add("block", BLOCKS, name)


def register_fusion(name: str) -> Callable[[Part], Part]:
    """Add a module that is called as `fusion(scanned, gates, packing)`, for a block's `fusion`."""
    return _add("fusion", FUSIONS, name)


def register_resampling(name: str) -> Callable[[Part], Part]:
    """Add a module that is called as `resampling(f, displacement, geometry)`, for a block's `resampling`."""
    return _add("resampling", RESAMPLINGS, name)


def register_reordering(name: str) -> Callable[[Part], Part]:
    """Add a subclass of `Reordering` that is called as `reordering(f, shift, geometry)`, for a block's `reordering`."""
    return _add("reordering", REORDERINGS, name)


def register_decoder(name: str) -> Callable[[Part], Part]:
    """Add a module that gives each point of an object its features, for the object backbone's `decoder`."""
    return _add("decoder", DECODERS, name)


def register_loss(name: str) -> Callable[[Part], Part]:
    """Add a class whose objects are called as `loss(logits, labels)`, for a task model's `criteria`."""
    return _add("loss", LOSSES, name, in_weights=False)


def register_augmentation(name: str) -> Callable[[Part], Part]:
    """Add a class whose objects map a batch on the device to a batch, for a config's `augment`."""
    return _add("augmentation", AUGMENTATIONS, name, in_weights=False)


def register_reader(name: str) -> Callable[[Part], Part]:
    """Add a subclass of `Reader`, for the `type` of a split."""
    return _add("reader", READERS, name, in_weights=False)
