"""The task model for scenes."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..building import Spec
from ..errors import InputError
from .inputs import InputDict
from .registry import build_model, register
from .scene_backbone import SceneBackbone
from .scene_points import joined_features
from .tasks import TaskModel


@register()
class DM3DSegmentor(TaskModel):
    """Gives `seg_logits` [N, classes]; the labels are `segment` [N].

    It has the arguments and the state-dict keys of Pointcept's DefaultSegmentorV2. A `head` replaces its linear layer.
    Without either, the backbone's own `num_classes` gives the logits, as under Pointcept's DefaultSegmentor.
    """

    label_key, logits_key = "segment", "seg_logits"

    def __init__(
        self,
        backbone: Spec,
        num_classes: int | None = None,
        backbone_out_channels: int | None = None,  # may be left out if the backbone has `out_channels`
        head: Spec | None = None,
        criteria: Sequence[Spec] | None = None,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(backbone, criteria, freeze_backbone)
        self.joins_levels = isinstance(self.backbone, SceneBackbone) and self.backbone.enc_mode
        width = getattr(self.backbone, "out_channels", backbone_out_channels)
        width = sum(self.backbone.enc_channels) if self.joins_levels else width
        if backbone_out_channels not in (None, width):
            raise InputError(f"backbone_out_channels is {backbone_out_channels}, but the backbone gives {width}.")
        if head is not None:
            self.seg_head = build_model(head, **({"in_channels": width} if width else {}))
        elif num_classes is None and getattr(self.backbone, "num_classes", None):
            self.seg_head = nn.Identity()
        elif num_classes and width:
            self.seg_head = nn.Linear(width, num_classes)
        else:
            raise InputError("DM3DSegmentor needs num_classes and backbone_out_channels, or else a head.")

    def features(self, batch: InputDict) -> Tensor:
        """[N, C]. Of an encoder alone, they are those of all its levels side by side."""
        output = self.backbone(batch, return_point=True) if self.joins_levels else self.backbone(batch)
        return output if isinstance(output, Tensor) else joined_features(output)

    def forward(self, batch: InputDict) -> dict[str, Tensor]:
        return self.outputs(self.seg_head(self.features(batch)), batch)
