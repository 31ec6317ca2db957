"""The model card: all that training decided. Testing, prediction and export read it, and nothing beside it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..building import Spec
from ..errors import InputError
from ..tasks import TASKS, Task, task_of
from .host_preprocessing import own_preprocessing

FORMAT_VERSION = 2
CARD_KEY, FORMAT_KEY = "dm3d_card", "dm3d_format"
# The keys of a split's config that hold a decision, and the card's fields for them.
SPLIT_FIELDS = {
    "label_field": "label_field",
    "ignore": "ignored_labels",
    "merged": "merged_labels",
    "unit": "unit",
    "feature_scales": "feature_scales",
}


@dataclass
class ModelCard:
    """What `model.safetensors` and the checkpoints hold beside the tensors."""

    model: dict[str, Any]
    preprocessing: list[dict[str, Any]] = field(default_factory=list)  # the validation split's `transform` list
    class_names: list[str] = field(default_factory=list)
    category_names: list[str] = field(default_factory=list)
    class_labels: list[int] = field(default_factory=list)  # each class's number in the files, if not 0, 1, 2, ...
    up: str | None = "y"  # the axis that pointed up in training; None if that is unknown
    category_probe: list[list[float]] = field(default_factory=list, repr=False)  # see training/category_probe.py
    pose_probe: dict[str, Any] = field(default_factory=dict, repr=False)  # see models/probes.py
    familiarity: dict[str, Any] = field(default_factory=dict, repr=False)  # likewise
    task: str = ""  # a key of TASKS; by default the one that the model's type implies
    label_field: str | int | None = None  # of users' files; None stands for the first with a label's usual name
    ignored_labels: list[int | str] = field(default_factory=list)
    merged_labels: list[list[int]] = field(default_factory=list)  # [a number in the files, one of `class_labels`]
    unit: str | None = None  # "metre" if files that declare their unit are converted; None takes them as they are
    feature_scales: dict[str, float] = field(default_factory=dict)  # the value in the files that the model sees as 1
    training_files: list[str] | None = field(default=None, repr=False)  # see data/fingerprints.py; None if unknown
    test_split: dict[str, Any] = field(default_factory=dict)  # the reader's config, for a named data set
    provenance: dict[str, Any] = field(default_factory=dict)  # version, data, epoch, scores; a config adds more

    def __post_init__(self) -> None:
        self.task = self.task or task_of(self.model).name

    @staticmethod
    def from_config(config: Spec) -> "ModelCard":
        """From a whole config or a model's."""
        model, data, task = dict(config.get("model", config)), config.get("data", {}), task_of(config)
        split = data.get("val") or data.get("train") or {}
        steps = list(split.get("transform") or ())
        return ModelCard(
            model,
            steps if task.domain == "objects" else own_preprocessing(steps),
            class_names=list(data.get("names", ())),
            category_names=list(data.get("category_names", ())),
            class_labels=list(data.get("labels", ())),
            up=data.get("up", "y" if task.domain == "objects" else "z"),
            task=task.name,
            test_split=_test_split(data),
            **{name: split[key] for key, name in SPLIT_FIELDS.items() if key in split},
        )

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any], source: object) -> "ModelCard | None":
        """The card of a file's metadata or of a checkpoint, in any format so far. `source` names it in messages."""
        version = str(metadata.get(FORMAT_KEY, 1))
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise InputError(f"{source} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade it.")
        if CARD_KEY not in metadata:
            return None
        try:  # Format 1 has the fields up to `category_probe`. The others default to what it did.
            card = ModelCard(**json.loads(metadata[CARD_KEY]))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {source}: its card is damaged ({error}).") from error
        if card.task not in list(TASKS):
            raise InputError(f"{source} is for the task {card.task!r}, which this release does not have. Upgrade it.")
        return card

    def metadata(self) -> dict[str, str]:
        """The entries that store the card in a weights file or a checkpoint."""
        return {FORMAT_KEY: str(FORMAT_VERSION), CARD_KEY: json.dumps(asdict(self))}

    def without_probes(self) -> "ModelCard":
        """For other weights of the same run: the probes fit only those that they were fitted to."""
        return replace(self, category_probe=[], pose_probe={}, familiarity={})

    @property
    def kind(self) -> Task:
        """The task's row of the table."""
        return TASKS[self.task]

    @property
    def is_for_objects(self) -> bool:
        """Whether the model takes single objects, rather than scenes."""
        return self.kind.domain == "objects"

    @property
    def grid_size(self) -> float | None:
        """The cells that scenes are thinned on, or else the backbone's finest."""
        sections = (*self.preprocessing, self.model.get("backbone", {}))
        return None if self.is_for_objects else next((s["grid_size"] for s in sections if "grid_size" in s), None)


def _test_split(data: Spec) -> dict[str, Any]:
    """Without its transforms and its folder's path. Pointcept's own test mode votes, so its validation split serves."""
    test = data.get("test") or {}
    split = (data.get("val") or {}) if test.get("test_mode") else test
    if "file_names" in split or "held_out" in split or "datasets" in split:
        return {}
    kept = {key: value for key, value in split.items() if key not in ("transform", "test_mode", "loop")}
    return kept | ({"data_root": None} if "data_root" in kept else {})
