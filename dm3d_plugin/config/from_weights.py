"""The config that scores weights, where none is named."""

from pathlib import Path
from typing import Any

from ..data.readers import READERS, open_reader, resolve_name
from ..data.transforms import TRANSFORMS
from ..errors import InputError
from ..models.card import ModelCard
from ..models.registry import unvetted_types
from ..models.weights import opened_type, read_card
from .format_1 import migrated_card
from .load import configs_folder, find_config, read_config

Settings = dict[str, Any]


def model_of(card: ModelCard, weights: Path) -> Settings:
    """The card's model without its losses, if neither it nor its preprocessing names a class that could run code."""
    model = {key: value for key, value in card.model.items() if key != "criteria"}
    foreign = (step["type"] for step in card.preprocessing if step["type"] not in TRANSFORMS)
    if name := next(unvetted_types(model), None) or next(foreign, None):
        raise InputError(
            f"{weights} asks for {name!r}, which could run code. Give the config of its run, with --config."
        )
    return {**model, "type": opened_type(model)}


def config_for(weights: Path, data_root: str | None) -> Settings:
    """For the weights' own data set, if `data_root` has its layout, and otherwise for a folder of the user's."""
    card = migrated_card(read_card(weights), weights, Path(data_root or "."))
    if card is None or not (card.test_split or card.provenance or card.training_files):
        raise InputError(f"{weights} does not say which data it is for. Name its config with --config.")
    if resolve_name(card.test_split.get("type", "")) in READERS:
        split = card.test_split | ({"data_root": data_root or ""} if "data_root" in card.test_split else {})
        if split.get("data_root") == "":
            raise InputError("Name the folder of the data to score, with --data.")
        try:
            open_reader(split)
            if data_root is None or "data_root" in split or card.kind.folder_config is None:
                return _for_data_set(card, weights, split)
        except InputError:
            if card.kind.folder_config is None:
                raise
    if card.kind.folder_config is None:
        raise InputError(f"{weights} was trained on one of Pointcept's data sets. Name its config with --config.")
    config = read_config(find_config(card.kind.folder_config))
    config["model"]["type"] = opened_type(card.model)
    return config


def _for_data_set(card: ModelCard, weights: Path, split: Settings) -> Settings:
    data = {"description": card.provenance.get("data", ""), "names": card.class_names, "up": card.up}
    if card.category_names:
        data |= {"category_names": card.category_names, "category_parts": card.model["category_parts"]}
    split = {**split, "type": resolve_name(split["type"]), "transform": card.preprocessing}
    config = read_config(configs_folder() / "_base_" / "dm3d_runtime.py")
    config["batch_size_test"] = 8 if card.is_for_objects else 1
    return config | {"task": card.task, "model": model_of(card, weights), "data": {**data, "test": split}}
