"""Keeps Pointcept's DefaultSegmentor from taking our backbone's features for logits, under any launcher."""

from pointcept.models.default import DefaultSegmentor
from torch import nn

from ..errors import InputError
from ..models.scene_backbone import SceneBackbone


def _require_logits(owner: nn.Module, name: str, part: nn.Module | None) -> None:
    if isinstance(owner, DefaultSegmentor) and isinstance(part, SceneBackbone) and not part.num_classes:
        raise InputError(
            f"DefaultSegmentor has no head, so it would train this backbone's {part.out_channels} features as classes. "
            "Set model.backbone.num_classes, as SpUNet's configs do."
        )


# A backbone is built without knowing its owner. PyTorch calls this when the two meet.
nn.modules.module.register_module_module_registration_hook(_require_logits)
