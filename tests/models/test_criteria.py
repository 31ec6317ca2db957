import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.errors import InputError
from dm3d_plugin.models.criteria import Criteria
from tests.host.harness import in_pointcept, needs_pointcept

WEIGHT = [1.0, 0.0, 5.0, 2.0, 0.5]
WEIGHTED = dict(type="CrossEntropyLoss", weight=WEIGHT, label_smoothing=0.2, balance=0.3)
LOVASZ = dict(type="LovaszLoss", mode="multiclass", ignore_index=-1, loss_weight=0.5)


def example(device="cpu"):
    """The last class is absent, and some rows have no label."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(60, 5, generator=generator).to(device).requires_grad_()
    return logits, torch.randint(-1, 4, (60,), generator=generator).to(device)


def assert_same_loss(ours, theirs, logits):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_is_pytorchs(weight, smoothing, device):
    logits, labels = example(device)
    criteria = Criteria([dict(type="CrossEntropyLoss", weight=weight, label_smoothing=smoothing)]).to(device)
    weight = weight and logits.new_tensor(weight)
    expected = F.cross_entropy(logits, labels, weight, ignore_index=-1, label_smoothing=smoothing)
    assert_same_loss(criteria(logits, labels), expected, logits)


def test_full_balance_counts_the_classes_alike():
    logits, labels = torch.tensor([[3.0, 0.0]]).repeat(100, 1), (torch.arange(100) < 10).long()
    loss = Criteria([dict(type="CrossEntropyLoss", balance=1)])(logits, labels)
    assert loss == pytest.approx(F.cross_entropy(logits[:2], torch.arange(2)).item(), rel=0.02)


def test_the_lovasz_loss_of_sure_answers_is_one_minus_their_iou(device):
    logits, labels = example(device)
    found, truth = logits.argmax(1)[labels >= 0], labels[labels >= 0]
    ious = [((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum() for c in range(4)]
    torch.testing.assert_close(Criteria([LOVASZ])(1e5 * logits, labels), 0.5 * (1 - torch.stack(ious).mean()))


@pytest.mark.parametrize("config", [dict(type="CrossEntropyLoss"), WEIGHTED, LOVASZ])
def test_a_batch_without_labels_gives_zero_and_a_gradient(config, device):
    logits, labels = example(device)
    loss = Criteria([config]).to(device)(logits, torch.full_like(labels, -1))
    assert loss.shape == () and loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


def test_the_losses_read_no_values_and_store_nothing():
    criteria = Criteria([WEIGHTED, LOVASZ]).to("meta")  # where reading a value, as a wait does, is an error
    logits, labels = example("meta")
    criteria(logits, labels).backward()
    assert criteria.capturable and criteria.losses[0].weight.is_meta and not criteria.state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [(dict(weight=[1, 2]), "2 class weights, but the model has 5"), (dict(weight=[-1] * 5), "at least 0")],
)
def test_bad_class_weights_are_named(change, message):
    with pytest.raises(InputError, match=message):
        Criteria([WEIGHTED | change])(*example())


@needs_pointcept
@in_pointcept
def test_pointcept_has_the_same_lovasz_loss_and_serves_other_options():
    from pointcept.models.losses import build_criteria

    logits, labels = example()
    ours = Criteria([LOVASZ])
    assert ours.capturable
    assert_same_loss(ours(logits, labels), build_criteria([LOVASZ])(logits, labels), logits)
    summed = Criteria([dict(type="CrossEntropyLoss", reduction="sum")])
    assert not summed.capturable
    assert_same_loss(summed(logits, labels), F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum"), logits)
