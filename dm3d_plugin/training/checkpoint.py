"""Checkpoints, in the layout of Pointcept's, so that either engine resumes the other's run."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..atomic import atomic_path
from ..config.load import Config
from ..errors import InputError

# The settings that shape the weights. A resumed run must keep them, though its data may have moved.
RECIPE = ("model", "data", "augment", "optimizer", "scheduler", "param_dicts", "epoch", "batch_size", "clip_grad",
          "gradient_accumulation_steps", "seed")  # fmt: skip
IF_SET = ("weight_averaging", "class_balance")


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(checkpoint, buffer)
    with atomic_path(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())


def recipe_of(config: Config) -> dict[str, str]:
    """The settings in RECIPE, by dotted key."""
    sections = (*RECIPE, *filter(config.get, IF_SET))
    return {key: value for section in sections for key, value in _flatten(section, config[section])}


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner != "data_root":
                yield from _flatten(f"{key}.{inner}", item)
    else:
        yield key, json.dumps(value, default=str)


def check_resumable(checkpoint: dict[str, Any], config: Config, path: Path) -> None:
    if "recipe" not in checkpoint:
        raise InputError(f"{path} was not written by DM3D's trainer. Start a new run from it, with --weights.")
    then, now = checkpoint["recipe"], recipe_of(config)
    changes = [
        f"{key}={then.get(key, 'unset')} (now {now.get(key, 'unset')})"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]
    if changes:
        raise InputError(
            f"The run in {path.parents[1]} was started with {', '.join(changes[:4])}. "
            f"To resume it, repeat its options, or use --config {path.parents[1] / 'config.py'}."
        )
