from itertools import accumulate

import pytest
import torch

import dm3d_plugin
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import DeformableMambaBlock
from dm3d_plugin.models.weights import ModelCard, save_weights

TINY = dict(
    type="DM3D-v1m2",
    in_channels=3,
    grid_size=0.1,
    stride=(2, 2),
    enc_channels=(8, 16, 16),
    enc_convs=(1, 1, 0),
    enc_depths=(0, 2, 1),
    dec_channels=(8, 16),
    dec_convs=(1, 0),
    dec_depths=(0, 1),
)


def build(device="cpu", **options):
    torch.manual_seed(0)
    return dm3d_plugin.build_model(dict(type="DM3DSegmentor", num_classes=5, backbone=TINY | options)).to(device)


def room(count, size=(2.0, 1.5, 0.5)):
    return torch.rand(count, 3, generator=torch.Generator().manual_seed(count)) * torch.tensor(size)


def batch_of(*clouds, device="cpu", labelled=False):
    coord = torch.cat(clouds)
    batch = dict(coord=coord, feat=(7 * coord).sin(), offset=torch.tensor(list(accumulate(map(len, clouds)))))
    if labelled:
        batch["segment"] = 4 - torch.arange(len(coord)) % 6
    return {key: value.to(device) for key, value in batch.items()}


def has_finite_gradients(model):
    return all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
def test_a_scene_gives_the_same_logits_alone_and_in_a_batch(device, assert_near):
    model, scene, large, tiny = build(device).eval(), room(300), room(900, (9, 4, 1)) - 3, room(2)
    alone = model(batch_of(scene, device=device))["seg_logits"]
    for clouds, first in ((scene, large, tiny), 0), ((tiny, large, scene), 902), ((scene, scene), 300):
        assert_near(model(batch_of(*clouds, device=device))["seg_logits"][first : first + 300], alone, 1e-4)


@torch.no_grad()
def test_logits_follow_the_order_of_the_points(device, assert_near):
    model, scene, shuffled = build(device).eval(), room(400), torch.randperm(400)
    logits = model(batch_of(scene, device=device))["seg_logits"]
    assert_near(model(batch_of(scene[shuffled], device=device))["seg_logits"], logits[shuffled], 1e-4)


@torch.no_grad()
def test_grid_coord_names_the_cells(assert_near):
    model, batch = build().eval(), batch_of(room(400))
    cells, logits = (batch["coord"].double() / 0.1).floor().int(), model(batch)["seg_logits"]
    assert_near(model(batch | {"grid_coord": cells + 17})["seg_logits"], logits, 1e-6)
    assert not torch.allclose(model(batch | {"grid_coord": cells // 2})["seg_logits"], logits, atol=1e-3)


@pytest.mark.parametrize(
    "scene",
    [room(1), room(10), room(1).repeat(50, 1), room(30).repeat(3, 1), room(200, (2, 2, 0)), room(200, (200, 200, 6))],
    ids=["one point", "ten points", "one place", "duplicates", "flat", "sweep"],
)
def test_degenerate_scenes_give_finite_results(scene, device):
    model = build(device, grid_size=0.02)
    model(batch_of(scene, device=device, labelled=True))["loss"].backward()
    assert has_finite_gradients(model)
    assert model.eval()(batch_of(scene, device=device))["seg_logits"].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_follows_float32(dtype, device, assert_near):
    model, batch = build(device).eval(), batch_of(room(200), room(50), device=device, labelled=True)
    with torch.autocast(device.type, dtype):
        output = model(batch)
    output["loss"].backward()
    assert has_finite_gradients(model)
    assert_near(output["seg_logits"], model(batch)["seg_logits"], 0.1 if dtype == torch.bfloat16 else 0.02)


def test_checkpointing_keeps_less_and_changes_no_gradient(device, assert_near):
    gradients, kept = [], []
    for checkpointing in False, True:
        model = build(device, checkpointing=checkpointing, drop_path=0.5)
        kept.append(0)

        def count(tensor):
            kept[-1] += tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = model(batch_of(room(200), room(90), device=device, labelled=True))["loss"]
        loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_near(*gradients, 1e-4)
    assert kept[1] < kept[0] / 3


def test_the_scans_carry_context_both_ways():
    """Two patches, too far apart for any convolution. Only the scans link them."""
    options = dict(stride=(), enc_channels=(8,), enc_convs=(0,), dec_channels=(), dec_convs=(), dec_depths=())

    def influences(order):
        model = build(**options, enc_depths=(2,), order=order, block=dict(paths=["forward"])).double().eval()
        for block in model.backbone.encoder[0].blocks:
            block.local.proj.weight.data.zero_()  # Local's scale is the whole cloud's
        batch = batch_of(room(20, (0.4, 0.4, 0.4)), room(20, (0.4, 0.4, 0.4)) + 8) | {"offset": torch.tensor([40])}
        feat = batch["feat"].requires_grad_()
        first, second = (half.sum() for half in model(batch)["seg_logits"].chunk(2))
        backwards = torch.autograd.grad(first, feat, retain_graph=True)[0][20:]
        return bool(torch.autograd.grad(second, feat)[0][:20].any()), bool(backwards.any())

    assert influences("z") == (True, False)
    assert influences(("z", "z-reversed")) == (True, True)


def test_the_default_has_ptv3s_widths_and_varies_its_order(device):
    backbone = dm3d_plugin.build_model(dict(type="DM3D-v1m2", in_channels=3)).to(device)
    blocks = [block for stage in backbone.encoder for block in stage.blocks]
    assert {type(block) for block in blocks} == {DeformableMambaBlock}
    assert [block.local_norm.normalized_shape[0] for block in blocks] == [64, 128, 256, 512]
    assert len({order for stage in backbone.encoder for order in stage.orders}) == 4
    features = backbone(batch_of(room(40), room(9), device=device))
    features.square().mean().backward()
    assert features.shape == (49, 64) and has_finite_gradients(backbone)


def test_enc_mode_gives_a_row_for_each_cloud():
    backbone = dm3d_plugin.build_model(TINY | {"enc_mode": True})
    features = backbone(batch_of(room(100), room(3)))
    features.square().sum().backward()
    assert features.shape == (2, backbone.out_channels) and has_finite_gradients(backbone)


def test_a_frozen_backbone_stays_in_evaluation_mode():
    model = dm3d_plugin.build_model(dict(type="DM3DSegmentor", num_classes=5, backbone=TINY, freeze_backbone=True))
    assert model.train().seg_head.training and not model.backbone.training
    assert [name for name, value in model.named_parameters() if value.requires_grad] == [
        "seg_head.weight",
        "seg_head.bias",
    ]


def test_weights_of_pointcepts_segmentor_open_without_it(tmp_path):
    model, batch = build().eval(), batch_of(room(50))
    criteria = [dict(type="CrossEntropyLoss"), dict(type="LovaszLoss", mode="multiclass")]
    config = dict(type="DefaultSegmentorV2", num_classes=5, backbone_out_channels=8, backbone=TINY, criteria=criteria)
    save_weights(tmp_path / "model.safetensors", model, ModelCard(config))
    opened = dm3d_plugin.load(tmp_path / "model.safetensors")
    assert type(opened) is type(model) and torch.equal(opened(batch)["seg_logits"], model(batch)["seg_logits"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(order="peano"), "hilbert-trans"),
        (dict(enc_depths=(1, 1)), "enc_depths"),
        (dict(dec_channels=(8, 0)), "dec_channels"),
        (dict(stride=(2, 3)), "stride"),
        (dict(grid_size=0), "grid_size"),
        (dict(block=dict(reordering="global")), "quadratic"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        build(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(feat=torch.zeros(9, 6)), "in_channels=3"),
        (dict(feat=torch.full((9, 3), torch.nan)), "NaN"),
        (dict(feat=None), "needs a tensor `feat`"),
        (dict(grid_coord=torch.zeros(9, 3)), "integers"),
    ],
)
def test_bad_batches_are_named(change, message):
    with pytest.raises(InputError, match=message):
        build()(batch_of(room(9)) | change)
