"""Task models: a backbone, a head and losses. Each takes a batch and returns a dict, as Pointcept expects."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..building import Spec, construct
from ..errors import InputError
from .criteria import Criteria
from .inputs import InputDict, read_coord, require
from .part_loss import PartLoss
from .registry import build_model, register

if TYPE_CHECKING:
    from .weights import ModelCard

MASKED_LOGIT = -1e4  # finite in every precision


class TaskModel(nn.Module):
    """With `freeze_backbone`, only the head learns: the backbone stays in evaluation mode."""

    card: "ModelCard"  # set by `load`
    label_key: str
    logits_key: str

    def __init__(self, backbone: Spec, criteria: Sequence[Spec] | None, freeze_backbone: bool) -> None:
        super().__init__()
        self.backbone = build_model(backbone, enc_mode=self.label_key == "category")
        self.criteria, self.freeze_backbone = Criteria(criteria), freeze_backbone
        if freeze_backbone:
            self.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "TaskModel":
        super().train(mode)
        self.backbone.train(mode and not self.freeze_backbone)
        return self

    @property
    def capturable(self) -> bool:
        return getattr(self.backbone, "capturable", False) and self.criteria.capturable

    def build_head(self, head: Spec) -> nn.Module:
        """The head's `in_channels` may be left out if the backbone has `out_channels`."""
        width = getattr(self.backbone, "out_channels", None)
        return build_model(head, **({"in_channels": width} if width else {}))

    def features(self, batch: InputDict) -> Tensor:
        """The backbone's output. Pointcept's backbones return a `Point`, with the features in `feat`."""
        output = self.backbone(batch)
        return output if isinstance(output, Tensor) else output["feat"]

    def outputs(self, logits: Tensor, batch: InputDict) -> dict[str, Tensor]:
        """The loss, given labels. Pointcept's trainer takes only scalars, so a training step gets no logits."""
        if self.label_key not in batch:
            return {self.logits_key: logits}
        loss = self.criteria(logits, batch[self.label_key])
        return {"loss": loss} if self.training else {"loss": loss, self.logits_key: logits}


@register()
class DM3DClassifier(TaskModel):
    """Gives `cls_logits` [B, classes]; the labels are `category` [B]."""

    label_key, logits_key = "category", "cls_logits"

    def __init__(
        self, backbone: Spec, head: Spec, criteria: Sequence[Spec] | None = None, freeze_backbone: bool = False
    ) -> None:
        super().__init__(backbone, criteria, freeze_backbone)
        self.head = self.build_head(head)

    def forward(self, batch: InputDict) -> dict[str, Tensor]:
        return self.outputs(self.head(self.features(batch)), batch)


@register()
class DM3DPartSegmentor(TaskModel):
    """Gives `seg_logits` [N, parts]; the labels are `segment` [N].

    `category_parts` lists each category's parts. In evaluation, the parts of other categories than a cloud's
    `cls_token` are masked. The loss runs over all parts, unless `mask_loss` is set.
    """

    label_key, logits_key = "segment", "seg_logits"
    owns_part: Tensor

    def __init__(
        self,
        backbone: Spec,
        head: Spec,
        category_parts: Sequence[Sequence[int]] = (),
        criteria: Sequence[Spec] | None = None,
        mask_loss: bool = False,
        part_loss: Spec | None = None,  # arguments of PartLoss, which then takes the place of `criteria` in training
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(backbone, criteria, freeze_backbone)
        if mask_loss and any(config.get("label_smoothing") for config in criteria or ()):
            raise InputError("label_smoothing would ask for the parts that mask_loss masks. Turn one of them off.")
        self.mask_loss = mask_loss
        self.part_loss = (
            construct(PartLoss, part_loss, "part_loss", category_parts=category_parts)
            if part_loss is not None
            else None
        )
        self.head = self.build_head(head)
        self.category_parts = [list(parts) for parts in category_parts]
        owns_part = [[part in parts for part in range(head["num_classes"])] for parts in self.category_parts]
        self.register_buffer("owns_part", torch.tensor(owns_part, dtype=torch.bool), persistent=False)

    def forward(self, batch: InputDict) -> dict[str, Tensor]:
        logits = self.head(self.features(batch))
        if self.part_loss and self.training and self.label_key in batch:
            category = require(batch, "cls_token", "The parts depend on each shape's category").flatten()
            return {"loss": self.part_loss(logits, batch[self.label_key], category, read_coord(batch)[1])}
        if self.mask_loss:
            return self.outputs(self.masked(logits, batch), batch)
        outputs = self.outputs(logits, batch)
        return outputs if self.training else outputs | {self.logits_key: self.masked(logits, batch)}

    def masked(self, logits: Tensor, batch: InputDict) -> Tensor:
        if not self.category_parts:
            return logits
        category = require(batch, "cls_token", "The parts depend on each shape's category").flatten()
        rows = torch.arange(logits.shape[0], device=logits.device)
        cloud = (rows[:, None] >= batch["offset"].to(logits.device)).sum(1)
        return logits.masked_fill(~self.owns_part[category[cloud]], MASKED_LOGIT)
