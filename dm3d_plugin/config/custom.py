"""Builds the config for a user's folder: from a scan of its files to train, and from the weights' card to test."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..building import require_count
from ..data.batch import feature_width
from ..data.files.measured import NOISE_CODES
from ..data.fingerprints import Fingerprint, KnownFiles
from ..data.poses import USUAL_UP_AXES
from ..data.readers import open_reader
from ..data.readers.scanning import FileFacts
from ..data.readers.splits import Entry, Listing
from ..data.samples import AXES, FEATURES, check_up
from ..data.scene_recipe import loop_for
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models.card import ModelCard
from ..models.weights import opened_type, read_card
from ..pretrained import find_weights
from ..tasks import task_of
from . import format_1
from .classes import OTHERS, Classes, find_classes, unknown_labels
from .from_weights import model_of
from .load import find_config, read_config, splits_of
from .selection import Selection

OWN_SETTINGS = ("enc_mode", "drop_path", "checkpointing")  # of a backbone; they shape no tensor that is kept
CROPS = ("DM3DSceneCrop", "DM3DCrop")
WIDEST_RANGE = 32  # Files whose intensities differ by a larger factor come in different units, and share no scale.
Settings = dict[str, Any]
GRID_TOLERANCE = 1.5  # Scans whose spacing differs by a smaller factor can share a grid.
ROTATIONS = ("none", "up", "any")
DEFAULTS: Settings = {"rotation": "none", "val_fraction": 0.2, "split_seed": 0, "ignore": [], "val": []}


def complete(config: Settings, folder: Settings, flat: Settings | None, testing: bool, given: Collection[str]) -> None:
    """Fill in the classes, the files of each split and the model's input.

    Args:
        folder: the config's section of that name.
        flat: the config as it was written, if it was completed before. It then keeps its classes and its model.
        testing: whether the config's `weight` is to be scored, and not trained on.
        given: the keys that the command line set.
    """
    weights = config.get("weight") and Path(config["weight"]).expanduser()
    root = Path(config["data"]["test" if testing else "train"]["data_root"]).expanduser().resolve()
    card = format_1.migrated_card(read_card(weights), weights, root, flat if testing else None) if weights else None
    is_flat = flat is not None
    settings = {key: value for key, value in folder.items() if value is not None}
    if testing and card is not None and card.class_names:
        _follow_card(config, _checked(settings), card, root, given, is_flat)
    else:
        _learn_from(
            config, _checked(_folder_of(config) | settings if is_flat else settings), card, root, is_flat, testing
        )
    config["data"]["miou_over"] = "present"


def _folder_of(config: Settings) -> Settings:
    """The `folder` section that a flat config has settled."""
    split = config["data"]["train"]
    own = {"label": split.get("label_field"), "ignore": split.get("ignore", []), "up": config["data"].get("up")}
    return {**own, "features": split.get("features", [])}


def _checked(folder: Settings) -> Settings:
    """With every key, and with a lone value, as in `folder.features=color`, made a list."""
    folder = dict.fromkeys(("label", "features", "up", "size", "points", "grid_size")) | DEFAULTS | folder
    for key in ("features", "ignore", "val"):
        if isinstance(folder[key], str | int):
            folder[key] = [folder[key]]
    folder["val"] = [name for names in folder["val"] for name in str(names).split(",")]  # 08,09 is not a literal
    if unknown := [key for key in folder["features"] or () if key not in FEATURES]:
        raise InputError(f"folder.features may list {', '.join(FEATURES)}, but not {unknown[0]!r}.")
    if folder["up"] not in (*AXES, None):
        raise InputError(f"folder.up is x, y or z, not {folder['up']!r}.")
    if folder["rotation"] not in ROTATIONS:
        raise InputError(f"folder.rotation is none, up or any, not {folder['rotation']!r}.")
    if not (isinstance(folder["val_fraction"], int | float) and 0 <= folder["val_fraction"] < 1):
        raise InputError(f"folder.val_fraction must be at least 0 and below 1, not {folder['val_fraction']!r}.")
    try:
        folder["names"] = {int(code): str(name) for code, name in folder.get("names", {}).items()}
    except (AttributeError, ValueError):
        raise InputError("""folder.names names each number, as in folder.names="{2: 'ground', 6: 'roof'}".""") from None
    if not isinstance(folder.setdefault("codes", {}), dict):
        raise InputError("""folder.codes gives a merged class its number, as in folder.codes="{'vegetation': 4}".""")
    if folder["points"] is not None:
        require_count("folder.points", folder["points"])
    size = folder["grid_size"]
    if size is not None and not (isinstance(size, int | float) and size > 0):
        raise InputError(f"folder.grid_size must be a positive number, not {size!r}.")
    return folder


def _follow_card(
    config: Settings, folder: Settings, card: ModelCard, root: Path, given: Collection[str], is_flat: bool
) -> None:
    """The card decides. The user may only say how these files differ: their label field, ignored labels and up axis."""
    task, own = task_of(config), config["model"]
    if opened_type(card.model) != opened_type(own):
        raise InputError(f"{config['weight']} holds a {card.model['type']}, not a {own['type']}.")
    if not (is_flat and json.dumps(own) == json.dumps(card.model)):  # Only a named config may ask for any class.
        config["model"] = model_of(card, config["weight"])
    scenes = task.domain == "scenes"
    is_default = folder["up"] is None or (scenes and folder["up"] == "z" and "folder.up" not in given)
    up = card.up if is_default else check_up(folder["up"], card.up)
    ignore = list(dict.fromkeys([*card.ignored_labels, *folder["ignore"]]))
    classes = Classes(card.class_names, card.class_labels, card.merged_labels, ignore)
    field = card.label_field if folder["label"] is None else folder["label"]
    selection = Selection(Listing(root, task.labels_clouds, card.class_names), scenes, field, ignore)
    features = _features_of(card)
    for split in splits_of(config):
        split.update(transform=card.preprocessing, features=features, feature_scales=card.feature_scales, up=up)
        split.update({"grid_size": card.grid_size, "unit": card.unit} if scenes else {"model_up": card.up})
    trained = KnownFiles(list(map(Fingerprint.decode, card.training_files or ())), "color" in features)
    _select_for_test(config, folder, selection, classes, trained, up)
    config["data"]["up"] = card.up
    if card.training_files is None:
        config["data"]["test"]["coverage"]["note"] = "The weights do not record their training files."


def _select_for_test(
    config: Settings, folder: Settings, selection: Selection, classes: Classes, trained: KnownFiles, up: str | None
) -> None:
    """The folder's test files, or else its validation files, or else all; without those that training saw."""
    listing, split = selection.listing, config["data"]["test"]
    if split["split"] == "train":  # asked for by name
        considered = listing.within("train") or listing.entries
        scored = selection.labelled(considered)
        if not listing.within("train") and trained.fingerprints:
            scored = [entry for entry in scored if trained.copies(selection.facts[entry].fingerprint)]
    else:
        considered, scored = [], []
        for entries in (
            selection.named(folder["val"]),
            listing.within(split["split"]),
            listing.within("val"),
            listing.within("test"),
            listing.entries,
        ):
            considered += entries
            if scored := selection.labelled(entries):
                break
        scored = selection.unseen(scored, trained, up)
    if not scored:
        raise selection.explain_none(
            [each for each in dict.fromkeys(considered) if each in selection.left_out], "score"
        )
    noise = [
        code for code in NOISE_CODES if selection.scenes and all(selection.facts[entry].is_las for entry in scored)
    ]
    unknown = [] if listing.by_class else unknown_labels(selection, scored, classes)
    classes.ignore += [label for label in unknown if OTHERS in classes.ignore or label in noise]
    _set_classes(config, classes, selection)
    split.update(selection.settings(scored, considered))


def _learn_from(
    config: Settings, folder: Settings, card: ModelCard | None, root: Path, is_flat: bool, testing: bool
) -> None:
    task, data = task_of(config), config["data"]
    scenes = task.domain == "scenes"
    listing = Listing(root, task.labels_clouds, data["names"] if is_flat else ())
    selection = Selection(listing, scenes, folder["label"], folder["ignore"])
    named = selection.named(folder["val"])
    given = {"val": named or listing.within("val"), "test": listing.within("test")}
    evaluated = {*named, *listing.within("val"), *given["test"]}
    candidates = [entry for entry in listing.entries if testing or entry not in evaluated]
    if folder["label"] is None and not listing.by_class:
        selection.choose_field(candidates)
    if not (pool := selection.labelled(candidates)):
        raise selection.explain_none(candidates, "score" if testing else "train on")

    if is_flat:
        train = data["train"]
        classes = Classes(data["names"], train.get("labels", []), train.get("merged", []), list(folder["ignore"]))
    else:
        classes = find_classes(selection, pool, folder)
        if folder.get("start_from") and not (config.get("weight") or testing):
            card = _start_from_shipped(config, folder, selection, pool)
        _set_model(config, folder, card, [selection.facts[entry] for entry in pool])
        config["augment"] = [*config["augment"], *_rotations(folder)]
        config["new_head"] = card is None or (card.class_names, card.class_labels or classes.labels) != (
            classes.names,
            classes.labels,
        )
        if (
            card is not None
            and not (config["new_head"] or folder["size"])
            and "head" in card.model
            and card.kind is task
        ):
            config["model"]["head"] = dict(card.model["head"])
    data["up"] = folder["up"]
    by_color = "color" in data["train"].get("features", ())
    earlier = list(map(Fingerprint.decode, card and card.training_files or ()))
    if testing:  # weights that name no classes
        _select_for_test(config, folder, selection, classes, KnownFiles(earlier, by_color), folder["up"])
        return

    known = None if listing.by_class else classes.label_map
    scored = {name: selection.labelled(entries, known) for name, entries in given.items()}
    drawn: list[Entry] = []
    if not any(scored.values()):
        recorded = set(data["train"].get("held_out") or ())  # by a flat config
        drawn = [entry for entry in pool if entry.name in recorded]
        if len(drawn) < len(recorded) or not (is_flat and "held_out" in data["train"]):
            drawn = selection.draw(pool, folder["val_fraction"], folder["split_seed"], KnownFiles(earlier, by_color))
        scored["val"] = drawn
    held_out = set(drawn)
    training = [entry for entry in pool if entry not in held_out]
    trained = KnownFiles(earlier + selection.fingerprints(training), by_color)
    scored = {name: selection.unseen(entries, trained, folder["up"]) for name, entries in scored.items()}
    if unknown := unknown_labels(selection, scored["val"] + scored["test"], classes):
        if listing.by_class:
            raise InputError(f"{root} has no training files of the class {unknown[0]!r}.")
        classes.ignore += unknown
    _set_classes(config, classes, selection)

    chosen = {"train": training, "val": scored["val"] or scored["test"], "test": scored["test"] or scored["val"]}
    for split in splits_of(config):
        considered = candidates if split["split"] == "train" else [*evaluated, *drawn]
        split.pop("held_out", None)
        split.update(selection.settings(chosen[split["split"]], considered))
    data["train"]["held_out"] = [entry.name for entry in drawn]
    config["evaluate"] = config["evaluate"] and bool(chosen["val"])


def _rotations(folder: Settings) -> list[Settings]:
    """Where the up axis is unknown, each shape is turned about one of the two usual ones."""
    about_up = {"type": "DM3DRotate", "axis": folder["up"] or "".join(sorted(USUAL_UP_AXES))}
    return {"none": [], "up": [about_up], "any": [{"type": "DM3DRandomOrientation"}]}[folder["rotation"]]


def _start_from_shipped(
    config: Settings, folder: Settings, selection: Selection, pool: list[Entry]
) -> ModelCard | None:
    """Take the weights `folder.start_from` if the scans are like theirs, and if they saw none of the folder's files."""
    path = find_weights(folder["start_from"])
    card, facts = read_card(path), [selection.facts[entry] for entry in pool]
    if card is None or card.grid_size is None or folder["size"]:
        return None
    features = _usual_features(facts) if folder["features"] is None else folder["features"]
    ratio = (folder["grid_size"] or _suitable_grid(facts)) / card.model["backbone"]["grid_size"]
    if features != _features_of(card) or not 1 / GRID_TOLERANCE < ratio < GRID_TOLERANCE:
        return None
    trained = KnownFiles(list(map(Fingerprint.decode, card.training_files or ())), by_color=False)
    selection.scan(selection.listing.entries)
    if any(trained.knows(each.fingerprint, each.anchor_positions) for each in selection.facts.values()):
        return None
    config["weight"] = str(path)
    return card


def _suitable_grid(facts: list[FileFacts]) -> float:
    return float(f"{np.median([each.grid_size for each in facts]):.2g}")


def _set_classes(config: Settings, classes: Classes, selection: Selection) -> None:
    count = len(classes.names)
    config["data"].update(names=classes.names, num_classes=count, description=f"your files, in {count} classes")
    config["model"].get("head", config["model"])["num_classes"] = count
    if classes.labels:
        config["data"]["labels"] = list(classes.labels)
    for split in splits_of(config):
        split["class_names"] = list(classes.names)
        if not selection.listing.by_class:
            split.update(label_field=selection.field, labels=list(classes.labels), ignore=list(classes.ignore))
            split["merged"] = list(classes.merged)


def _features_of(card: ModelCard) -> list[str]:
    return [key for key in feature_keys(card.preprocessing) if key in FEATURES]


def _set_model(config: Settings, folder: Settings, card: ModelCard | None, facts: list[FileFacts]) -> None:
    """The backbone's sizes are those of `folder.size`, or else the weights', or else the config's own."""
    own, task = config["model"]["backbone"], task_of(config)
    model = ModelCard.from_config(read_config(find_config(folder["size"]))) if folder["size"] else card
    if model is not None:
        theirs = model.model.get("backbone", {})
        if theirs.get("type") != own["type"]:
            raise InputError(
                f"{folder['size'] or config['weight']} has the backbone {theirs.get('type')}, but this config needs "
                f"{own['type']}. Objects and scenes have different backbones."
            )
        inherited = {key: value for key, value in theirs.items() if key not in (*OWN_SETTINGS, "num_categories")}
        if task.labels_clouds:
            inherited.pop("decoder", None)
        kept = {key: value for key, value in own.items() if key in (*OWN_SETTINGS, "decoder", "num_points")}
        config["model"]["backbone"] = kept | inherited
    if task.domain == "scenes":
        _set_scene_input(config, folder, model, card, facts)
    else:
        features = _features_of(card) if card and folder["features"] is None else folder["features"] or []
        points = folder["points"] or (_points_of(model) if model else None) or own["num_points"]
        for step in _steps(config, "DM3DResample", "DM3DFarthestPoints"):  # written for the config's own count
            step["count"] = step["count"] * points // own["num_points"]
        config["model"]["backbone"].update(num_points=points, in_channels=3 + _set_features(config, features))
    for split in splits_of(config):
        split["feature_scales"] = _scales(facts, card) if "strength" in split["features"] else {}


def _scales(facts: list[FileFacts], card: ModelCard | None) -> dict[str, float]:
    """One full scale for the intensities of all files: 1, or a power of two less one. The weights' own if it fits."""
    tops = [each.top_strength for each in facts if each.top_strength]
    if not tops or max(tops) > WIDEST_RANGE * min(tops):
        return {}
    scale, earlier = 2 ** max(1, int(np.ceil(max(tops))).bit_length()) - 1, card and card.feature_scales.get("strength")
    return {"strength": earlier if earlier and scale <= earlier < WIDEST_RANGE * scale else scale}


def _points_of(card: ModelCard) -> int | None:
    counts = (step["count"] for step in card.preprocessing if step["type"] == "DM3DFarthestPoints")
    return card.model["backbone"].get("num_points") or next(counts, None)


def _steps(config: Settings, *kinds: str) -> list[Settings]:
    """The augmentations and transforms of these types."""
    lists = [config["augment"], *(split["transform"] for split in splits_of(config))]
    return [step for steps in lists for step in steps if step["type"] in kinds]


def _set_features(config: Settings, feat_keys: list[str]) -> int:
    """Returns the width of `feat`."""
    for split in splits_of(config):
        split["features"] = [key for key in feat_keys if key in FEATURES]
    for step in _steps(config, "DM3DCollect"):
        step.pop("feat_keys", None)
        step.update({"feat_keys": list(feat_keys)} if feat_keys else {})
    return sum(map(feature_width, feat_keys))


def _set_scene_input(
    config: Settings, folder: Settings, model: ModelCard | None, card: ModelCard | None, facts: list[FileFacts]
) -> None:
    """The features and the grid are the user's, or else the weights', or else what suits the files."""
    backbone, steps = config["model"]["backbone"], config["data"]["train"]["transform"]
    theirs = model.preprocessing if model and model.preprocessing else steps
    sampling = next(step for step in (*theirs, *steps) if step["type"] == "DM3DGridSample")
    grid_size = folder["grid_size"] or (backbone["grid_size"] if card else _suitable_grid(facts))
    sampled_size = float(f"{sampling['grid_size'] * grid_size / backbone['grid_size']:.9g}")
    backbone["grid_size"] = grid_size
    for section in (*_steps(config, "DM3DGridSample"), *splits_of(config)):
        section["grid_size"] = sampled_size

    if folder["features"] is None and card is not None and card.preprocessing:
        feat_keys = list(feature_keys(card.preprocessing))
    else:
        features = _usual_features(facts) if folder["features"] is None else folder["features"]
        feat_keys = [*features, *(key for key in feature_keys(theirs) if key not in FEATURES)]
    if not (feat_keys or backbone.get("heights")):
        feat_keys = ["height"]
    backbone["in_channels"] = _set_features(config, feat_keys)
    for split in splits_of(config):
        split.update(up=folder["up"], unit="metre")
        if "height" in feat_keys and all(step["type"] != "DM3DHeight" for step in split["transform"]):
            split["transform"].insert(1, {"type": "DM3DHeight"})


def _usual_features(facts: list[FileFacts]) -> list[str]:
    """Colour, and intensity where it is a fraction. Raw counts differ too much between sensors and flights."""
    has = {
        "color": all(each.is_colorful for each in facts),
        "strength": all(each.top_strength and each.top_strength <= 1 and not each.is_las for each in facts),
    }
    return [key for key, present in has.items() if present]


def fit_epoch_to_scenes(config: Settings) -> None:
    """A step sees one crop of a tile, so an epoch draws each tile several times."""
    train, crops = config["data"]["train"], _steps(config, *CROPS)
    if crops and "loop" not in train:
        train["loop"] = loop_for([cells for *_, cells in open_reader(train).tiles], crops[0]["count"])
    config["data"]["loop"] = train.get("loop", 1)  # Pointcept's launcher overwrites the split's.
