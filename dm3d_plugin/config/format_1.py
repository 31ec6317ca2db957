"""What a run of format 1 decided. Its card lacks much of that, but its checkpoint lists the run's settings."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.fingerprints import for_card
from ..data.readers import open_reader
from ..errors import InputError
from ..models.card import CARD_KEY, ModelCard
from ..models.weights import read_checkpoint

Settings = dict[str, Any]


def recipe_in(checkpoint: Path) -> Settings | None:
    """The sections of the config that shaped the weights, if the file is a last checkpoint of format 1."""
    stored = read_checkpoint(checkpoint) if checkpoint.suffix == ".pth" and checkpoint.is_file() else {}
    if CARD_KEY in stored or "recipe" not in stored:
        return None
    config: Settings = {}
    for key, text in stored["recipe"].items():
        *parents, last = key.split(".")
        node = config
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = json.loads(text)
    return config


def data_root_of(run: Path) -> Path | None:
    """The first data folder in a run's config.py, which is read as text and not run."""
    config = run / "config.py"
    found = config.is_file() and re.search(
        r"""data_root=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", config.read_text("utf-8")
    )
    return Path(ast.literal_eval(found[1])).expanduser().resolve() if found else None


def migrated_card(
    card: ModelCard | None, weights: Path, data_root: Path, flat_config: Settings | None = None
) -> ModelCard | None:
    """The card with the label rules and the fingerprints of its run, as far as its folder or `flat_config` tells.

    The training files are looked for where the run had them, and if that folder has gone, in `data_root`.
    """
    if card is not None and (card.training_files is not None or card.provenance):
        return card
    run = weights.absolute().parents[1 if weights.absolute().match("*/model/*.pth") else 0]
    recipe = recipe_in(weights) or recipe_in(run / "model" / "model_last.pth") or flat_config
    if recipe is None or "held_out" not in recipe["data"]["train"]:
        return card
    recorded = ModelCard.from_config(recipe)
    if card is not None and card.class_names != recorded.class_names:  # weights that were put there from another run
        return card
    card = replace(card or recorded, label_field=recorded.label_field, ignored_labels=recorded.ignored_labels)
    root = Path(recipe["data"]["train"]["data_root"]).expanduser() if recipe is flat_config else data_root_of(run)
    try:
        reader = open_reader({**recipe["data"]["train"], "data_root": root if root and root.is_dir() else data_root})
        return replace(card, training_files=for_card(reader.fingerprints()))
    except InputError:
        return card
