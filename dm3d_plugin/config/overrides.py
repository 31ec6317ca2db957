"""Overrides from the command line. Each one takes effect or is refused."""

import ast
import difflib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..pretrained import find_weights, shipped_weights
from .host_recipes import adopt
from .imports import import_custom
from .load import Config, configs_folder, find_config, has_dm3d_trainer, read_config, splits_of

WORDS = {"true": True, "false": False, "none": None}
# The readers of users' folders, and the keys of the `folder` section that a config for each may leave out.
OWN_READERS = {
    "DM3DClassFoldersDataset": ("val",),
    "DM3DLabelledObjectsDataset": ("val", "codes"),
    "DM3DLabelledScenesDataset": ("val", "codes"),
}


def load_config(name: str | Path | None, options: Mapping[str, Any] | None = None, testing: bool = False) -> Config:
    """A config file or a shipped config, with `options` applied: {"optimizer.lr": 1e-3, "data_root": ...}.

    One with a `folder` section is completed from its data, to train on that or for `testing` its weights.
    Without a name, it is the config that scores the option `weight`.
    """
    options = dict(options or {})
    if options.get("weight") is not None:
        options["weight"] = _weights_path(options["weight"])
    if name is not None:
        config = read_config(find_config(name))
    elif options.get("weight") is None:
        raise InputError("Name the weights to test, with --weights.")
    else:
        from .from_weights import config_for  # It needs torch.

        config = config_for(find_weights(options["weight"]), options.get("data_root"))
    if config.get("weight") is not None:
        config["weight"] = _weights_path(config["weight"])
    for key in ("model", "data"):
        if not isinstance(config.get(key), dict):
            raise InputError(f"{name} is not a complete config: it has no `{key}`.")
    for key in [key for key in options if key.partition(".")[0] == "custom_imports"]:
        config.setdefault("custom_imports", {"imports": []})
        _apply(config, key, options.pop(key))
    import_custom(config)
    if "train.type" in options:
        _apply(config, "train.type", options.pop("train.type"))
    adopt(config)  # first, so that the options reach what it adds
    spread_data_root(config)
    if config["data"].get("train", {}).get("type") in OWN_READERS:
        _build_for_folder(config, options, testing)
    else:
        _apply_all(config, options)
        adopt(config)
    _fit_eval_epoch(config, asked="eval_epoch" in options)
    return Config(config)


def _weights_path(name: str) -> str:
    return str(find_weights(name)) if name in shipped_weights() else name


def _build_for_folder(config: dict[str, Any], options: dict[str, Any], testing: bool) -> None:
    """The options that say what to build come first, and those for the built model and data last. Each applies once."""
    is_flat = "folder" not in config
    flat = deepcopy(config) if is_flat else None
    if not is_flat or testing:
        offered = OWN_READERS[config["data"]["train"]["type"]] + ("label", "ignore", "up") * is_flat
        config["folder"] = dict.fromkeys(offered) | config.get("folder", {})
    late = {
        key: value
        for key, value in options.items()
        if key.startswith(("model.", "data.", "augment")) and not key.endswith((".split", ".data_root"))
    }
    _apply_all(config, {key: value for key, value in options.items() if key not in late})
    is_settled = is_flat and not testing and (config["resume"] or not {"data_root", "weight"} & options.keys())
    if is_settled or config["data"]["train"]["data_root"] is None:
        return _apply_all(config, late)
    from ..data.readers import open_reader  # These need torch.
    from . import custom, format_1

    folder, root = config.pop("folder", {}), config["data"]["train"]["data_root"]
    checkpoint = Path(config["save_path"]).expanduser() / "model" / "model_last.pth"
    if config["resume"] and (recipe := format_1.recipe_in(checkpoint)):  # It goes on as it began.
        config.update(recipe, weight_averaging=0, class_balance=0, frozen_statistics=0)
        for split in splits_of(config):
            split["data_root"] = root
        config["evaluate"] = config["evaluate"] and bool(open_reader(config["data"]["val"]).names)
        return _apply_all(config, {key: value for key, value in options.items() if not key.startswith("folder.")})
    if "grid_size" in folder:
        folder["grid_size"] = folder["grid_size"] or late.get("model.backbone.grid_size")
    if any(key.startswith("model.backbone") for key in late):  # The user's own backbone would not fit the weights.
        folder.pop("start_from", None)
    custom.complete(config, folder, flat, testing, options.keys())
    _apply_all(config, late)
    if not testing and "grid_size" in folder:
        custom.fit_epoch_to_scenes(config)


def _apply_all(config: dict[str, Any], options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        _apply(config, key, value)


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` words. A value is a Python literal, true, false, none, a list such as 1,2,3, or else text."""
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise InputError(f"An option is written key=value, not {pair!r}.")
        is_path = key.rpartition(".")[2] in ("data_root", "save_path", "weight") and text.lower() != "none"
        options[key] = text if is_path and not key.startswith("model.") else _parse_value(text)
    return options


def _parse_value(text: str) -> Any:
    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return WORDS.get(node.id.lower(), node.id)
        if isinstance(node, ast.List | ast.Tuple):
            return [value_of(item) for item in node.elts]
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: value_of(keyword.value) for keyword in node.keywords}
        return ast.literal_eval(node)

    try:
        return value_of(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return text


def spread_data_root(config: dict[str, Any]) -> None:
    """Pointcept ignores a top-level `data_root` that no split uses. Here it moves them all."""
    root = config.pop("data_root", None)
    # One of Pointcept's defaults is left over where the splits were moved instead.
    is_left_over = "test_only" in config and str(root).startswith("data/") and not Path(root).is_dir()
    roots = [split["data_root"] for split in _with_root(splits_of(config))]
    if root is not None and root not in roots and not (is_left_over and all(Path(each).is_dir() for each in roots)):
        _set_data_root(config, root)


def _with_root(splits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The configs that name a folder, among these and those that they concatenate."""
    nested = [inner for split in splits for inner in _with_root(split.get("datasets", []))]
    return [split for split in splits if "data_root" in split] + nested


def _set_data_root(config: dict[str, Any], root: str) -> None:
    splits = _with_root(splits_of(config))
    if not splits:
        raise InputError("This config reads no data folder, so --data and data_root cannot apply.")
    kind = (config["data"].get("val") or {}).get("type")
    for split in splits:  # The other data sets of a joint training lie elsewhere.
        is_joined = not any(split is each for each in splits_of(config))
        if not is_joined or kind in (None, "ConcatDataset", split["type"]):
            split["data_root"] = root


def _apply(config: dict[str, Any], key: str, value: Any) -> None:
    if key == "data_root":
        return _set_data_root(config, value)
    *parents, last = key.split(".")
    if not parents and key not in _runtime_keys():
        if key in config and not isinstance(config[key], dict):
            raise InputError(
                f"Setting {key} would change nothing: it is only a variable that the config was written with. "
                "Set the keys that use it; `dm3d config` prints them."
            )
        if key not in config:
            raise _unknown(config, key)
    node: Any = config
    checked_when_built = False  # Constructors refuse keys that they do not take, so new ones may be added for them.
    for part in parents:
        if isinstance(node, dict) and part not in node and checked_when_built:
            node[part] = {}
        node = node[_index(node, part, config, key)]
        checked_when_built |= isinstance(node, dict) and "type" in node and parents[0] not in ("train", "test")
    may_be_new = isinstance(node, dict) and (checked_when_built or not parents)
    node[last if may_be_new else _index(node, last, config, key)] = value


def _index(node: Any, part: str, config: dict[str, Any], key: str) -> str | int:
    if isinstance(node, dict) and part in node:
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise _unknown(config, key)


def _runtime_keys() -> set[str]:
    return {*read_config(configs_folder() / "_base_" / "dm3d_runtime.py"), "task", "provenance", "test_corruptions"}


def _unknown(config: dict[str, Any], key: str) -> InputError:
    keys = list(_dotted_keys(config))
    near = [known for known in keys if known.endswith(f".{key}")] or difflib.get_close_matches(key, keys, n=1)
    hint = f"Did you mean {' or '.join(near[:3])}?" if near else "`dm3d config` prints the keys."
    return InputError(f"The config has no option {key!r}. {hint}")


def _dotted_keys(node: Any, prefix: str = "") -> Iterable[str]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield f"{prefix}{key}"
        if isinstance(value, dict | list):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def _fit_eval_epoch(config: dict[str, Any], asked: bool) -> None:
    """Pointcept's `eval_epoch` is the number of evaluations in a run, and must divide `epoch`."""
    epochs, evaluations = config.get("epoch"), config.get("eval_epoch")
    for key, value in (("epoch", epochs), ("eval_epoch", evaluations)):
        if type(value) is not int or value < 1:
            raise InputError(f"{key} must be a whole number of at least 1, not {value!r}.")
    assert isinstance(epochs, int) and isinstance(evaluations, int)
    if not has_dm3d_trainer(config):
        config["eval_epoch"] = max(count for count in range(1, evaluations + 1) if epochs % count == 0)
    elif asked or evaluations > 1:
        config.update(eval_interval=max(1, epochs // evaluations), eval_epoch=1)


def settle(config: dict[str, Any]) -> Config:
    """Give a config that Pointcept's own launcher has read the meaning that `load_config` gives it."""
    config = {key: None if value == "None" else value for key, value in config.items()}
    spread_data_root(config)
    if config["eval_epoch"] > 1 or config["data"]["train"].get("loop") == config["epoch"]:
        config["data"]["train"].pop("loop", None)  # set by that launcher, to fold several epochs into one
        config["data"]["train"].update({"loop": config["data"]["loop"]} if "loop" in config["data"] else {})
    adopt(config)
    _fit_eval_epoch(config, asked=False)
    return Config(config)
