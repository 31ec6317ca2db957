import pytest
import torch

from dm3d_plugin import build_model
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import is_decayed
from dm3d_plugin.ops import Packing

TASKS = ["classifier", "parts"]
VARIANTS = [
    dict(block=dict(paths=["forward"], fusion="sum")),
    dict(block=dict(paths=["deformable"])),
    dict(frequencies=2, alternate=True),
    dict(block=dict(paths=["channel", "deformable"], resampling="nearest", reordering="global", fusion="frequency")),
    dict(block=dict(resampling="off", reordering="wide"), order="z"),
    dict(block=dict(reordering="hard", gain="off"), order="sampling"),
    dict(block=dict(resampling="off", reordering="off", gain="off")),
]


def logits_of(outputs):
    return outputs.get("cls_logits", outputs.get("seg_logits"))


def test_the_papers_classifier_has_the_papers_parameters():
    head = dict(type="DM3DClsHead", num_classes=40)
    model = build_model(dict(type="DM3DClassifier", backbone=dict(type="DM3D-v1m1"), head=head))
    assert sum(parameter.numel() for parameter in model.parameters()) == 9_743_220
    spared = {name.rpartition(".")[2] for name, each in model.named_parameters() if not is_decayed(name, each)}
    assert spared >= {"bias", "alpha", "beta", "class_token", "class_position", "log_sigma", "A_log", "skip"}


@pytest.mark.parametrize(("task", "variant"), [*[(task, {}) for task in TASKS], *[(TASKS[0], v) for v in VARIANTS]])
def test_every_parameter_learns_and_no_cloud_depends_on_its_batch(task, variant, tiny_model, batch_of, assert_near):
    model = tiny_model(task, in_channels=6, radius=0.6, drop_path=0, **variant)
    clouds = [torch.rand(size, 6) * scale for size, scale in [(60, 1), (5, 1), (200, 30)]]
    outputs = model(batch_of(clouds))
    assert list(outputs) == ["loss"]
    outputs["loss"].backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    model.eval()
    alone = [logits_of(model(batch_of([cloud]))).clamp(min=-99) for cloud in clouds]
    for order in [0, 1, 2], [2, 1, 0]:
        torch.manual_seed(order[0])
        together = logits_of(model(batch_of([clouds[i] for i in order]))).clamp(min=-99)
        assert (together - torch.cat([alone[i] for i in order])).abs().max() < 1e-4


def test_the_offsets_get_a_gradient(tiny_model, batch_of):
    model = tiny_model(radius=0.6, drop_path=0, block=dict(squeeze_channels=8))
    model(batch_of([torch.rand(50, 3), torch.rand(40, 3)]))["loss"].backward()
    for name, parameter in model.backbone.blocks[0].mixer.deformation.named_parameters():
        assert parameter.grad.abs().max() > 0, name


def test_extra_features_count(tiny_model, batch_of):
    model, cloud = tiny_model(in_channels=6).eval(), torch.rand(50, 6)
    other = torch.cat([cloud[:, :3], torch.rand(50, 3)], 1)
    assert not torch.allclose(model(batch_of([cloud]))["cls_logits"], model(batch_of([other]))["cls_logits"])


def test_evaluation_masks_the_parts_of_other_categories(tiny_model, batch_of, device):
    batch = batch_of([torch.rand(30, 3), torch.rand(70, 3)]) | {"cls_token": torch.tensor([0, 1], device=device)}
    is_masked = tiny_model("parts").eval()(batch)["seg_logits"] < -1000
    assert is_masked.tolist() == [[False, False, True, True, True]] * 30 + [[True, True, False, False, False]] * 70


@pytest.mark.parametrize("task", ["classifier", "parts"])
def test_a_frozen_backbone_keeps_its_weights_and_statistics(task, tiny_config, batch_of, device):
    model = build_model(tiny_config(task) | dict(freeze_backbone=True)).to(device).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(batch_of([torch.rand(30, 3), torch.rand(70, 3)]))["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1).step()
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert {name.partition(".")[0] for name in changed} == {"head"}


def test_a_masked_loss_runs_over_the_parts_of_the_clouds_category(tiny_config, batch_of, device):
    model = build_model(tiny_config("parts") | dict(mask_loss=True)).to(device)
    batch = batch_of([torch.rand(30, 3), torch.rand(70, 3)])  # of the category with the parts 2, 3 and 4
    model(batch)["loss"].backward()
    assert (model.head[-1].bias.grad != 0).tolist() == [False, False, True, True, True]
    outputs = model.eval()(batch)
    expected = torch.nn.functional.cross_entropy(outputs["seg_logits"][:, 2:], batch["segment"] - 2)
    assert outputs["loss"].item() == pytest.approx(expected.item())
    smoothed = [dict(type="CrossEntropyLoss", label_smoothing=0.1)]
    with pytest.raises(InputError, match="label_smoothing"):
        build_model(tiny_config("parts") | dict(mask_loss=True, criteria=smoothed))


@torch.no_grad()
def test_alternating_blocks_let_the_first_token_hear_of_the_last(tiny_model, device):
    coord = torch.linspace(0, 9, 40, device=device)[:, None].expand(-1, 3)
    packing = Packing.uniform(1, 40, device)
    for alternate in False, True:
        backbone = tiny_model(alternate=alternate, block=dict(paths=["forward"])).backbone.eval()
        for block in backbone.blocks:
            block.local.proj.weight.zero_()  # Local's spread is the whole cloud's.
        tokens = torch.randn(40, 24, device=device)
        changed = torch.cat([tokens[:-1], -tokens[-1:]])
        first, second = (backbone.encode(each, coord, packing)[-1][0, 1] for each in (tokens, changed))
        assert torch.equal(first, second) != alternate


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(offset=torch.tensor([0, 20])), "Cloud 0 of the batch is empty"),
        (dict(offset=torch.tensor([10, 19])), "`coord` has 20 rows, but `offset` ends at 19"),
        (dict(coord=torch.rand(20, 3).index_fill(0, torch.tensor([12]), torch.nan)), "1 points have NaN.*cloud 1"),
        (dict(coord=torch.rand(2, 10, 3)), r"`coord` must be \[N, 3\]"),
        (dict(feat=None), "3 features beside xyz"),
        (dict(cls_token=torch.tensor([0, 2])), r"one category in 0\.\.1"),
    ],
)
def test_a_bad_batch_is_named(change, message, tiny_model, batch_of, device):
    batch = batch_of([torch.rand(10, 6)] * 2) | {k: v if v is None else v.to(device) for k, v in change.items()}
    with pytest.raises(InputError, match=message):
        tiny_model("parts", in_channels=6)(batch)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (dict(widht=3), "has no option 'widht'"),
        (dict(block=dict(reordering="soft")), "Unknown reordering 'soft'; choose one of window"),
        (dict(block=dict(paths=["backward"])), "list one or more of forward"),
        (dict(channels=32), "group_size, 6, must divide the inner width, 64"),
    ],
)
def test_a_bad_config_is_named(backbone, message, tiny_model):
    with pytest.raises(InputError, match=message):
        tiny_model(**backbone)
