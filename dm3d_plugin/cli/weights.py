"""List the trained weights that come with the package, or describe one weights file.

A listed name works wherever the path of a weights file does.
"""

import argparse
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..pretrained import shipped_weights
from ..text import printable

LISTED_CLASSES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", nargs="?", metavar="WEIGHTS", help="a name or a file, to print what its card holds")


def run(arguments: argparse.Namespace) -> None:
    from ..models.weights import read_card

    if not (names := [arguments.weights] if arguments.weights else list(shipped_weights())):
        print("This installation has no trained weights.")
    for name in names:
        if (card := read_card(name if arguments.weights else shipped_weights()[name])) is None:
            raise InputError(f"{name} does not describe its model.")
        classes = card.class_names if arguments.weights else card.class_names[:LISTED_CLASSES]
        facts: dict[str, Any] = {
            "task": card.task,
            "classes": classes + ["..."] * (len(classes) < len(card.class_names)),
        }
        if arguments.weights:
            keys = "class_labels", "merged_labels", "ignored_labels", "label_field", "up", "unit", "grid_size"
            facts |= {key: getattr(card, key) for key in (*keys, "feature_scales")} | card.provenance
        else:
            facts |= {key: card.provenance.get(key) for key in ("data", "scores", "terms")}
        print(printable(name))
        for key, value in facts.items():
            if value not in (None, "", [], {}):
                print(printable(f"  {key.replace('_', ' ')}: {_text(value)}"))


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    return (
        ", ".join(map(str, value))
        if isinstance(value, list)
        else f"{value:.4g}"
        if isinstance(value, float)
        else str(value)
    )
