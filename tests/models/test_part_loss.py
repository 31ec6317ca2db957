import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.models.part_loss import PartLoss
from dm3d_plugin.ops import Packing

PARTS = [[0, 1, 2], [3, 4]]
LABELS, CATEGORY, PACKING = (
    torch.tensor([0, 0, 1, -1, 3, 4, 4]),
    torch.tensor([0, 1]),
    Packing.from_sizes([4, 3], "cpu"),
)


def test_the_cross_entropy_runs_over_each_shapes_own_parts():
    logits = torch.randn(7, 5)
    first, second = F.cross_entropy(logits[:3, :3], LABELS[:3]), F.cross_entropy(logits[4:, 3:], LABELS[4:] - 3)
    torch.testing.assert_close(
        PartLoss(PARTS, lovasz_weight=0)(logits, LABELS, CATEGORY, PACKING), (first + second) / 2
    )


def test_for_certain_predictions_the_lovasz_term_is_one_minus_the_instance_miou():
    logits = 30 * F.one_hot(torch.tensor([0, 2, 1, 1, 3, 3, 4])).float()
    with_term, without = (PartLoss(PARTS, lovasz_weight=each)(logits, LABELS, CATEGORY, PACKING) for each in (1, 0))
    assert float(with_term - without) == pytest.approx(1 - ((0.5 + 1 + 0) / 3 + (0.5 + 0.5) / 2) / 2, abs=1e-5)
