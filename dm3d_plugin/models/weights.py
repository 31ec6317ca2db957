"""Saving and opening weights. Opening a file never runs code from it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..atomic import atomic_path
from ..building import Spec
from ..errors import InputError
from ..pretrained import find_weights
from . import authors
from .card import ModelCard
from .registry import build_model, unvetted_types

LEAST_FRACTION = 0.01  # of the parameters, for a file to start from. Point-MAE's fills about 6% of our classifier.
Rename = Callable[[str], str]
STUDENT = "student."  # the part of a Sonata checkpoint that its own recipes start from


@dataclass
class LoadReport:
    loaded: list[str]
    left_random: list[str]  # the model's, which the file lacks or holds in another shape
    unused: list[str]  # the file's
    fraction: float  # of the model's parameters, that was loaded

    def __str__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} tensors, {self.fraction:.1%} of the parameters: {_summary(self.loaded)}."]
        if self.left_random:
            lines.append(f"{len(self.left_random)} stay random: {_summary(self.left_random)}.")
        if self.unused:
            lines.append(f"{len(self.unused)} in the file are not used: {_summary(self.unused)}.")
        return "\n".join(lines)


def _summary(names: list[str], most: int = 24) -> str:
    modules = (re.sub(r"\.\d+(?=\.|$)", "", name.rpartition(".")[0] or name) for name in names)
    groups = list(dict.fromkeys(".".join(module.split(".")[:4]) for module in modules))
    return ", ".join(groups[:most]) + (", ..." if len(groups) > most else "")


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def save_weights(path: str | Path, model: nn.Module, card: ModelCard) -> None:
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in _unwrapped(model).state_dict().items()}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(state, card.metadata()))


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """A `torch.save` file that holds only tensors, plain values and NumPy scalars."""
    scalar = np.float64(0).__reduce__()[0]
    dtypes = {type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)}
    allowed: list[Any] = [scalar, np.dtype, *dtypes]
    if torch.__version__ >= "2.6":  # files from NumPy 1 and 2 name the scalar differently
        allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowed):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises nearly anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"opening it would run {refused[1]}" if refused else "it is damaged, truncated or not a checkpoint"
        raise InputError(f"Cannot read {path}: {cause if Path(path).is_file() else 'no such file'}.") from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"Cannot read {path}: it holds a {type(checkpoint).__name__}, not a checkpoint.")
    return checkpoint


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], ModelCard | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            card = ModelCard.from_metadata(file.metadata() or {}, path)
            return {name: file.get_tensor(name) for name in file.keys()}, card  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path}: it is damaged or truncated ({error}).") from error


def _read(path: str | Path, partial: bool = False) -> tuple[dict[str, Tensor], ModelCard | None, bool]:
    """The tensors under our names, the card if there is one, and whether the names were the authors'."""
    path = find_weights(path)
    if path.suffix.lower() == ".safetensors":
        return *_read_safetensors(path), False
    checkpoint = read_checkpoint(path)
    state = next((checkpoint[key] for key in ("base_model", "state_dict") if key in checkpoint), checkpoint)
    state = {name.removeprefix("module."): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    if authors.is_authors_state(state):
        return authors.convert_state(state, keep_others=partial), None, True
    return state, ModelCard.from_metadata(checkpoint, path) or _card_of_run(path), False


def _card_of_run(checkpoint: Path) -> ModelCard | None:
    """A checkpoint of format 1 has no card, but its run's weights do."""
    folder = checkpoint.absolute().parent
    weights = folder.parent / "model.safetensors"
    card = _read_safetensors(weights)[1] if folder.name == "model" and weights.is_file() else None
    return card and card.without_probes()


def _fill(model: nn.Module, state: Mapping[str, Tensor], path: Path, partial: bool) -> LoadReport:
    own = model.state_dict()
    fitting = {name: tensor for name, tensor in state.items() if name in own and own[name].shape == tensor.shape}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    loaded = sum(size for name, size in sizes.items() if name in fitting)
    left_random, unused = ([name for name in each if name not in fitting] for each in (own, state))
    report = LoadReport(list(fitting), left_random, unused, loaded / sum(sizes.values()))
    if not loaded:
        raise InputError(f"{path} does not match the model: none of its {len(state)} tensors fits.")
    # A new head is what fine-tuning is for, but a backbone of other sizes is the wrong file.
    clashing = [name for name in unused if name in sizes and "head" not in name.partition(".")[0]]
    is_other_model = report.fraction < LEAST_FRACTION or sum(sizes[name] for name in clashing) > loaded
    if is_other_model or (not partial and (left_random or unused)):
        name = (clashing or left_random or unused)[0]
        theirs, ours = (tuple(each[name].shape) if name in each else "absent" for each in (state, own))
        raise InputError(f"{path} does not match the model: {name} is {theirs} in the file and {ours} in the model.")
    model.load_state_dict(fitting, strict=False)
    return report


def load_weights(
    model: nn.Module, path: str | Path, partial: bool = False, new_head: bool = False, rename: Rename = str
) -> LoadReport:
    """Fill `model` from any file that `load` opens.

    With `partial`, tensors that the file lacks stay as they are, and with `new_head` the head's do too.
    `rename` changes the file's names first.
    """
    state = {rename(name): tensor for name, tensor in _read(path, partial)[0].items()}
    if partial and not any(name.startswith(STUDENT) for name in _unwrapped(model).state_dict()):
        state = {name.removeprefix(STUDENT): tensor for name, tensor in state.items()}
    if new_head:
        state = {name: tensor for name, tensor in state.items() if not name.startswith(("head.", "seg_head."))}
    return _fill(_unwrapped(model), state, Path(path), partial)


def read_card(path: str | Path) -> ModelCard | None:
    """What a weights file says of its model, if anything. Foreign backbones are taken to have the paper's sizes."""
    state, card, from_authors = _read(path)
    if not from_authors:
        return card
    try:
        return ModelCard(authors.classifier_config(state))
    except InputError:
        return ModelCard({"backbone": {"type": "DM3D-v1m1"}})


def opened_type(model: Spec) -> str | None:
    """Our segmentor in place of Pointcept's: it has their arguments and keys, and needs no Pointcept."""
    kind, backbone = model.get("type"), model.get("backbone", {}).get("type")
    is_same = kind == "DefaultSegmentorV2" or (kind, backbone) == ("DefaultSegmentor", "DM3D-v1m2")
    return "DM3DSegmentor" if is_same else kind


def load(
    path: str | Path, device: str | torch.device = "cpu", config: Spec | None = None, **backbone: Any
) -> nn.Module:
    """Open a trained model, in evaluation mode, with its `ModelCard` as `.card`.

    `path` may also be the name of shipped weights, which `dm3d weights` lists.
    Our weights and checkpoints need nothing else. Pointcept's `.pth` needs `config`: the run's, or its model's. For a
    classifier of the authors', keywords such as `num_patches=` give what its tensors do not show.
    """
    path = find_weights(path)
    state, card, from_authors = _read(path)
    if card is not None and "folder" in (config or ()):  # Without its data, such a config describes no model.
        config = None
    if config is not None:
        described = ModelCard.from_config(config)
        card = replace(card, model=described.model) if card else described
    elif from_authors:
        try:
            card = ModelCard(authors.classifier_config(state))
        except InputError as error:
            raise InputError(f"Cannot open {path}: {error}") from None
    elif card is None:
        raise InputError(f"{path} does not describe its model. Pass config=, or open the run's model.safetensors.")
    if backbone:
        card.model["backbone"] = {**card.model["backbone"], **backbone}
    # Losses hold no weights, and may need Pointcept: an opened model reports plain cross-entropy.
    described_model = {key: value for key, value in card.model.items() if key != "criteria"}
    if config is None and (unvetted := next(unvetted_types(described_model), None)):
        raise InputError(f"{path} asks for the model {unvetted!r}, which could run code. To allow it, give a config.")
    model = build_model({**described_model, "type": opened_type(described_model)})
    _fill(model, state, path, partial=False)
    model.card = card
    return model.to(device).eval()
