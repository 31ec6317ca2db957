"""Checkpoints, in the layout of Pointcept's, so that either engine resumes the other's run."""

import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..atomic import atomic_path
from ..config.load import Config
from ..data.file_cache import content_digest, digest
from ..data.readers import READERS, open_reader
from ..errors import InputError

# The settings that shape the weights. A resumed run must keep them, though its data may have moved.
RECIPE = ("model", "data", "augment", "optimizer", "scheduler", "param_dicts", "epoch", "batch_size", "clip_grad",
          "gradient_accumulation_steps", "seed")  # fmt: skip
IF_SET = ("weight_averaging", "class_balance", "frozen_statistics")
NOT_IN_TRAINING = ("data.test.file_names", "data.test.trained_areas")
DATA, WEIGHTS = "data_digest", "weights_digest"


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(checkpoint, buffer)
    with atomic_path(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())


def recipe_of(config: Config) -> dict[str, str]:
    """The settings in RECIPE by dotted key, and a digest of the data."""
    sections = (*RECIPE, *filter(config.get, IF_SET))
    recipe = {key: value for section in sections for key, value in _flatten(section, config[section])}
    splits = [config.data[name] for name in ("train", "val") if config.data.get(name)]
    return {DATA: digest([_digest_of(split) for split in splits]), **recipe}


def _flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner not in ("data_root", "coverage") and f"{key}.{inner}" not in NOT_IN_TRAINING:
                yield from _flatten(f"{key}.{inner}", item)
    else:
        yield key, json.dumps(value, default=str)


def _digest_of(split: Mapping[str, Any]) -> Any:
    """Of the files' contents. For Pointcept's own data sets, which may be huge, of their names and sizes."""
    if split.get("data_root") is None:
        return [_digest_of(inner) for inner in split.get("datasets", ())]
    if split["type"] in READERS:
        return content_digest(open_reader(split).files())
    root, names = Path(split["data_root"]).expanduser(), split.get("split", ())
    folders = [root / name for name in ([names] if isinstance(names, str) else names) if (root / name).is_dir()]
    paths = [path for folder in folders for path in folder.glob("*/*")] or root.glob("*/*")
    return sorted((path.relative_to(root), path.is_file() and path.stat().st_size) for path in paths)


def describe_changes(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """How a recipe differs from an earlier one; empty if it does not. One of format 1 has no digest of its data."""
    if then.get(DATA, now[DATA]) != now[DATA]:
        return "other data"
    if then.get("weight") == now.get("weight") and then.get(WEIGHTS, now.get(WEIGHTS)) != now.get(WEIGHTS):
        return "other weights to start from"
    changed = [key for key in {**then, **now} if key not in (DATA, WEIGHTS) and then.get(key) != now.get(key)]
    return ", ".join(f"{key}={then.get(key, 'unset'):.80} (now {now.get(key, 'unset'):.80})" for key in changed[:4])


def check_resumable(checkpoint: dict[str, Any], recipe: Mapping[str, str], path: Path) -> None:
    if "recipe" not in checkpoint:
        raise InputError(f"{path} was not written by DM3D's trainer. Start a new run from it, with --weights.")
    if changes := describe_changes(checkpoint["recipe"], recipe):
        raise InputError(
            f"The run in {path.parents[1]} was started with {changes}. "
            f"To resume it, repeat its options and its data, or use --config {path.parents[1] / 'config.py'}."
        )
