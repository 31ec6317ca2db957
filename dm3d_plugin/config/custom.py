"""Completes a config that has a `folder` section from the user's files, and from the weights to start from."""

import json
from pathlib import Path
from typing import Any

from ..building import choose, require_count
from ..data.augment import VECTOR_KEYS
from ..data.readers import READERS, reader_config
from ..data.readers.splits import Listing
from ..data.readers.survey import Survey, survey
from ..data.samples import AXES, FEATURES
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models.weights import ModelCard, read_card
from ..training.folder import SPLIT_RECORD
from .load import find_config, read_config, splits_of

MOST_CLASSES = 1000
SPACINGS_PER_CELL = 3
OWN_SETTINGS = ("enc_mode", "drop_path", "checkpointing")  # of a backbone; they shape no tensor that is kept
Settings = dict[str, Any]


def complete(config: Settings, testing: bool = False) -> None:
    """Replace the `folder` section by what it implies. For `testing`, the weights' own classes and inputs count."""
    folder = _checked(config.pop("folder"))
    by_class = config["task"] == "classification"
    listing = Listing(Path(config["data"]["train"]["data_root"]).expanduser().resolve(), by_class)
    weights = config["weight"] and Path(config["weight"]).expanduser()
    card = read_card(weights) if weights else None
    if testing and card is not None and card.class_names:
        _take_over(config, card)
        folder["up"] = card.up if folder["up"] in (None, "z") else folder["up"]
    else:
        found = None if by_class else survey(listing, folder["label"], folder["ignore"], "grid_size" in folder)
        _set_classes(config, *_classes(listing, found, folder))
        _set_backbone(config, folder, card, found)
        config["new_head"] = card is None or card.class_names != config["data"]["names"]

    held_out = _recorded_split(weights) if testing and weights else None
    if held_out is None:
        held_out = listing.hold_out(folder["val_fraction"], folder["split_seed"])
    config["evaluate"] = config["evaluate"] and (listing.is_split or bool(held_out))
    config["data"].update(up=folder["up"], description=f"your files, in {config['data']['num_classes']} classes")
    for split in splits_of(config):
        split["held_out"] = list(held_out)
        if not by_class:
            split.update(label_field=folder["label"], ignore=list(folder["ignore"]))
        if "grid_size" in folder:
            split["up"] = folder["up"]
    if "grid_size" in folder and not testing:
        _fit_epoch_to_scenes(config)


def _checked(folder: Settings) -> Settings:
    """With a lone value, as in `folder.features=color`, made a list."""
    for key in ("features", "ignore"):
        if isinstance(folder.get(key), str | int):
            folder[key] = [folder[key]]
    if unknown := [key for key in folder["features"] or () if key not in FEATURES]:
        raise InputError(f"folder.features may list {', '.join(FEATURES)}, but not {unknown[0]!r}.")
    if folder["up"] not in (*AXES, None):
        raise InputError(f"folder.up is x, y or z, not {folder['up']!r}.")
    if not (isinstance(folder["val_fraction"], int | float) and 0 <= folder["val_fraction"] < 1):
        raise InputError(f"folder.val_fraction must be at least 0 and below 1, not {folder['val_fraction']!r}.")
    if not isinstance(folder.get("names") or {}, dict):
        raise InputError("""folder.names gives a name to each label, as in folder.names="{2: 'ground', 6: 'roof'}".""")
    if folder.get("points") is not None:
        require_count("folder.points", folder["points"])
    if folder.get("grid_size") is not None and not (
        isinstance(folder["grid_size"], int | float) and folder["grid_size"] > 0
    ):
        raise InputError(f"folder.grid_size must be a positive number, not {folder['grid_size']!r}.")
    return folder


def _recorded_split(weights: Path) -> list[str] | None:
    record = (weights.parent.parent if weights.match("model/*.pth") else weights.parent) / SPLIT_RECORD
    if not record.is_file():
        return None
    try:
        return list(json.loads(record.read_bytes())["held_out"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{record} should list the files that training left out, but it is damaged.") from error


def _classes(listing: Listing, found: Survey | None, folder: Settings) -> tuple[list[str], list[int]]:
    """The names of the classes, and their numbers in the files if they have any."""
    labels: list[Any] = found.labels if found else sorted({entry.group or "" for entry in listing.entries})
    if not 2 <= len(labels) <= MOST_CLASSES:
        listed = ", ".join(map(str, labels[:5])) + (", ..." if len(labels) > 5 else "")
        advice = "Name the field of labels with --options folder.label=NAME" if found else "Give each class a folder"
        raise InputError(
            f"Training needs 2 to {MOST_CLASSES} classes, but {listing.root} has {len(labels)} ({listed}). {advice}."
        )
    if found is None:
        trained = {entry.group for entry in listing.select("train", ())}
        if untrained := [name for name in labels if name not in trained]:
            raise InputError(f"{listing.root} has no training files of the class {untrained[0]!r}.")
    given = folder.get("names") or {}
    if isinstance(labels[0], str):
        if given:
            raise InputError("folder.names cannot apply, since the files' labels are names already.")
        return labels, []
    return [str(given.get(label, given.get(str(label), label))) for label in labels], labels


def _set_classes(config: Settings, names: list[str], labels: list[int]) -> None:
    config["data"].update(names=names, num_classes=len(names))
    config["model"].get("head", config["model"])["num_classes"] = len(names)
    for split in splits_of(config):
        split["class_names"] = list(names)
    if labels:
        for section in (config["data"], *splits_of(config)):
            section["labels"] = list(labels)


def _take_over(config: Settings, card: ModelCard) -> None:
    if card.model["type"].replace("DefaultSegmentorV2", "DM3DSegmentor") != config["model"]["type"]:
        raise InputError(f"{config['weight']} holds a {card.model['type']}, not a {config['model']['type']}.")
    config["model"] = {**card.model, "type": config["model"]["type"], "criteria": config["model"]["criteria"]}
    _set_classes(config, card.class_names, card.class_labels)
    for split in splits_of(config):
        split.update(transform=card.preprocessing, features=_features_of(card))
        if "grid_size" in split:
            split["grid_size"] = next(
                (s["grid_size"] for s in card.preprocessing if "grid_size" in s), split["grid_size"]
            )


def _features_of(card: ModelCard) -> list[str]:
    return [key for key in feature_keys(card.preprocessing) if key in FEATURES]


def _set_backbone(config: Settings, folder: Settings, card: ModelCard | None, found: Survey | None) -> None:
    """Its sizes are those of `folder.size`, or else the weights', or else the config's own. Its input follows."""
    own = config["model"]["backbone"]
    model = ModelCard.from_config(read_config(find_config(folder["size"]))) if folder["size"] else card
    if model is not None:
        theirs = model.model.get("backbone", {})
        if theirs.get("type") != own["type"]:
            raise InputError(
                f"{folder['size'] or config['weight']} has the backbone {theirs.get('type')}, but this config needs "
                f"{own['type']}. Objects and scenes have different backbones."
            )
        inherited = {key: value for key, value in theirs.items() if key not in (*OWN_SETTINGS, "num_categories")}
        if config["task"] == "classification":
            inherited.pop("decoder", None)
        kept = {key: value for key, value in own.items() if key in (*OWN_SETTINGS, "decoder", "num_points")}
        config["model"]["backbone"] = kept | inherited
    if "grid_size" in folder and found is not None:
        _set_scene_input(config, folder, model, card, found)
    else:
        features = _features_of(card) if card and folder["features"] is None else folder["features"] or []
        points = folder["points"] or (_points_of(model) if model else None) or own["num_points"]
        _set_object_input(config, points, own["num_points"], features)


def _points_of(card: ModelCard) -> int | None:
    counts = (step["count"] for step in card.preprocessing if step["type"] == "DM3DFarthestPoints")
    return card.model["backbone"].get("num_points") or next(counts, None)


def _steps(config: Settings, kind: str) -> list[Settings]:
    """The augmentations and transforms of one type."""
    lists = [config["augment"], *(split["transform"] for split in splits_of(config))]
    return [step for steps in lists for step in steps if step["type"] == kind]


def _set_features(config: Settings, feat_keys: list[str]) -> int:
    """Returns the width of `feat`."""
    for split in splits_of(config):
        split["features"] = [key for key in feat_keys if key in FEATURES]
    for step in _steps(config, "DM3DCollect") if feat_keys else ():
        step["feat_keys"] = list(feat_keys)
    return sum(3 if key in VECTOR_KEYS else 1 for key in feat_keys)


def _set_object_input(config: Settings, points: int, before: int, features: list[str]) -> None:
    """The config's counts of points were written for samples of `before`."""
    backbone = config["model"]["backbone"]
    backbone["num_points"] = points
    for step in _steps(config, "DM3DResample") + _steps(config, "DM3DFarthestPoints"):
        step["count"] = step["count"] * points // before
    backbone["in_channels"] = 3 + _set_features(config, features)


def _set_scene_input(
    config: Settings, folder: Settings, model: ModelCard | None, card: ModelCard | None, found: Survey
) -> None:
    """The features and the grid are the user's, or else the weights', or else what suits the files."""
    backbone, sampling = config["model"]["backbone"], _steps(config, "DM3DGridSample")[0]
    steps = model.preprocessing if model else ()
    sampling = next((step for step in steps if step["type"] == "DM3DGridSample"), sampling)
    suitable = max(backbone["grid_size"], float(f"{SPACINGS_PER_CELL * found.spacing:.1g}"))
    grid_size = folder["grid_size"] or (backbone["grid_size"] if card else suitable)
    sampled_size = round(sampling["grid_size"] * grid_size / backbone["grid_size"], 9)
    backbone["grid_size"] = grid_size
    for section in (*_steps(config, "DM3DGridSample"), *splits_of(config)):
        section["grid_size"] = sampled_size
    if folder["features"] is None and card is not None and card.preprocessing:
        feat_keys = list(feature_keys(card.preprocessing))
    else:
        features = (
            [key for key in found.features if key == "color"] if folder["features"] is None else folder["features"]
        )
        feat_keys = [*features, "height"]
    backbone["in_channels"] = _set_features(config, feat_keys)


def _fit_epoch_to_scenes(config: Settings) -> None:
    """A step sees one crop of a tile. Draw each tile so often that an epoch sees about as many points as there are."""
    train, crops = config["data"]["train"], _steps(config, "DM3DCrop")
    tiles = choose(READERS, reader_config(train), "data set").tiles
    if crops:
        loop = max(1, round(sum(cells for *_, cells in tiles) / len(tiles) / crops[0]["count"]))
        train["loop"] = loop + (loop == config["epoch"] > 1)  # `settle` would take that value for Pointcept's own.
