"""Overrides from the command line. Each one takes effect or is refused."""

import ast
import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from .load import Config, configs_folder, find_config, has_dm3d_trainer, read_config, splits_of

WORDS = {"true": True, "false": False, "none": None}


def load_config(name: str | Path, options: Mapping[str, Any] | None = None, testing: bool = False) -> Config:
    """A config file or a shipped config, with `options` applied: {"optimizer.lr": 1e-3, "data_root": ...}.

    One with a `folder` section is completed from its data, to train on that or for `testing` its weights.
    """
    config = read_config(find_config(name))
    for key in ("model", "data"):
        if not isinstance(config.get(key), dict):
            raise InputError(f"{name} is not a complete config: it has no `{key}`.")
    spread_data_root(config)
    for key, value in (options or {}).items():
        _apply(config, key, value)
    if "folder" in config and config["data"]["train"]["data_root"] is not None:
        from .custom import complete  # It needs torch.

        complete(config, testing)
        for key, value in (options or {}).items():  # What was asked for wins over what was found.
            if key.startswith(("model.", "data.", "augment")):
                _apply(config, key, value)
    _fit_eval_epoch(config, asked="eval_epoch" in (options or {}))
    return Config(config)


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
    if root is not None and all(split.get("data_root") != root for split in _with_root(splits_of(config))):
        _set_data_root(config, root)


def _with_root(splits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The configs that name a folder, among these and those that they concatenate."""
    nested = [inner for split in splits for inner in _with_root(split.get("datasets", []))]
    return [split for split in splits if "data_root" in split] + nested


def _set_data_root(config: dict[str, Any], root: str) -> None:
    splits = _with_root(splits_of(config))
    if not splits:
        raise InputError("This config reads no data folder, so --data and data_root cannot apply.")
    for split in splits:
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
    return {*read_config(configs_folder() / "_base_" / "dm3d_runtime.py"), "task"}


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
    _fit_eval_epoch(config, asked=False)
    return Config(config)
