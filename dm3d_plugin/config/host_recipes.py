"""Pointcept's own configs on our trainer: the same recipe, with the classes that stand in for Pointcept's."""

from typing import Any

from ..errors import InputError
from ..tasks import task_of
from .load import configs_folder, has_dm3d_trainer, read_config

SCENE_BACKBONE = "DM3D-v1m2"
HOOKS = {
    "CheckpointLoader": "DM3DCheckpointLoader",
    "InformationWriter": "DM3DInformationWriter",
    "SemSegEvaluator": "DM3DSemSegEvaluator",
    "ClsEvaluator": "DM3DEvaluator",
    "ShapeNetPartSegEvaluator": "DM3DEvaluator",
    "CheckpointSaver": "DM3DCheckpointSaver",
}


def adopt(config: dict[str, Any]) -> None:
    """Complete a config of Pointcept's that names our trainer or our scene backbone. Ours stay as they are."""
    model = config["model"]
    if model.get("type") == "DefaultSegmentor" and model.get("backbone", {}).get("type") == SCENE_BACKBONE:
        model["backbone"].setdefault("num_classes", config["data"].get("num_classes", 0))
    if not has_dm3d_trainer(config) or "test_only" not in config:  # a key of Pointcept's default runtime alone
        return
    is_new = "log_interval" not in config
    if is_new:
        _add_our_keys(config)
        config["hooks"] = [_our_hook(hook) for hook in config["hooks"] if hook["type"] != "IterationTimer"]
        if config["test"]["type"] == "SemSegTester":
            config["test"] = {"type": "DM3DSemSegTester"}
        elif config["test"]["type"] == "ClsTester":
            config["test"] = {"type": "DM3DTester"}
    _move_peak_rates(config, is_new)


def _add_our_keys(config: dict[str, Any]) -> None:
    defaults = read_config(configs_folder() / "_base_" / "dm3d_scenes.py") | {"task": task_of(config).name}
    for key, value in defaults.items():
        config.setdefault(key, value)
    if type(config["epoch"]) is int and type(config["eval_epoch"]) is int and config["eval_epoch"] > 0:
        config.setdefault("eval_interval", max(1, config["epoch"] // config["eval_epoch"]))
        config["eval_epoch"] = 1


def _our_hook(hook: dict[str, Any]) -> dict[str, Any]:
    if hook["type"] == "PreciseEvaluator":  # The last epoch counts, and its other choice unpickles a checkpoint.
        return {**hook, "test_last": True}
    if hook["type"] not in HOOKS:
        return hook
    return {key: value for key, value in hook.items() if value not in (None, False)} | {"type": HOOKS[hook["type"]]}


def _move_peak_rates(config: dict[str, Any], is_new: bool) -> None:
    """`max_lr` has a rate for each of Pointcept's parameter groups. We split those further, so each gets its own."""
    scheduler, groups = config.get("scheduler", {}), [config.get("optimizer", {}), *(config.get("param_dicts") or ())]
    peaks = scheduler.get("max_lr")
    if scheduler.get("type") not in ("OneCycleLR", "DM3DOneCycleLR") or peaks is None:
        return
    peaks = peaks if isinstance(peaks, list | tuple) else [peaks] * len(groups) * is_new
    if len(peaks) == len(groups):
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak
            group.pop("lr_scale", None)
        scheduler.update(type="DM3DOneCycleLR", max_lr=None)
    elif is_new:
        raise InputError(f"scheduler.max_lr needs {len(groups)} rates: the optimizer's, and one for each param_dicts.")
