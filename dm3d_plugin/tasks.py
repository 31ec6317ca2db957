"""The one table of tasks. Everything that depends on the task reads it here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .errors import InputError


@dataclass(frozen=True)
class Task:
    """What a model learns. `name` is a config's `task`.

    `label_key` names the labels in a batch, and `logits_key` the model's output; pre-training has neither. Models of
    the `domain` "objects" see normalised shapes, and those of "scenes" see scans at their own scale. `metric` is a key
    of `evaluation.metrics.METRICS`. `model_type` is part of the name of the models that have this task by default.
    `folder_config` names the shipped config that learns the task from a user's folder.
    """

    name: str
    label_key: str | None
    logits_key: str | None
    domain: Literal["objects", "scenes"]
    metric: str
    model_type: str | None = None
    folder_config: str | None = None

    @property
    def labels_clouds(self) -> bool:
        """Whether a whole cloud has one label."""
        return self.label_key == "category"


CLASSIFICATION = Task(
    "classification", "category", "cls_logits", "objects", "accuracy", "Classifier", "custom_classification"
)
PART_SEGMENTATION = Task("part_segmentation", "segment", "seg_logits", "objects", "part_iou", "PartSegmentor")
OBJECT_SEGMENTATION = Task(
    "object_segmentation", "segment", "seg_logits", "objects", "point_iou", None, "custom_segmentation"
)
SEMANTIC_SEGMENTATION = Task(
    "semantic_segmentation", "segment", "seg_logits", "scenes", "point_iou", None, "custom_scene"
)
PRETRAINING = Task("pretraining", None, None, "objects", "reconstruction", "Autoencoder")
TASKS = {
    task.name: task
    for task in (CLASSIFICATION, PART_SEGMENTATION, OBJECT_SEGMENTATION, SEMANTIC_SEGMENTATION, PRETRAINING)
}


def task_of(config: Mapping[str, Any]) -> Task:
    """The task of a whole config or of a model's. Where no `task` is named, the model's type decides."""
    model = config.get("model", config)
    kind, name = str(model.get("type")), config.get("task")
    if name is None:
        implied = (task for task in TASKS.values() if task.model_type and task.model_type in kind)
        task = next(implied, SEMANTIC_SEGMENTATION)
        has_categories = task is not PART_SEGMENTATION or model.get("category_parts")
        name = (task if has_categories else OBJECT_SEGMENTATION).name
    if name not in list(TASKS):
        raise InputError(f"task must be one of {', '.join(TASKS)}, not {name!r}.")
    takes_objects = kind == "DM3DPartSegmentor" or model.get("backbone", {}).get("type") == "DM3D-v1m1"
    return OBJECT_SEGMENTATION if TASKS[name] is SEMANTIC_SEGMENTATION and takes_objects else TASKS[name]
