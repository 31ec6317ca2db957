"""The scene backbone with neighbour layers, and what it offers Pointcept's pipelines."""

import pytest
import torch

import dm3d_plugin
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.scene_norms import ConditionalNorm
from dm3d_plugin.models.scene_points import joined_features
from tests.host.harness import in_pointcept, needs_pointcept
from tests.scenes.test_scene_backbone import TINY, batch_of, build, has_finite_gradients, room

PYRAMID = dict(layer="neighbour", heights=(1, 4))
both_layers = pytest.mark.parametrize("options", [{}, PYRAMID], ids=["convolution", "neighbour"])


class Point(dict):
    """Stands for Pointcept's."""


@torch.no_grad()
def test_logits_depend_on_neither_the_batch_nor_the_points_order_nor_the_origin(device, assert_near):
    model, scene, shuffled = build(device, **PYRAMID).eval(), room(400), torch.randperm(400)
    batch = batch_of(scene, device=device)
    alone = model(batch)["seg_logits"]
    assert_near(model(batch_of(room(2), room(900) - 3, scene, device=device))["seg_logits"][902:], alone, 1e-4)
    assert_near(model(batch_of(scene[shuffled], device=device))["seg_logits"], alone[shuffled], 1e-4)
    assert_near(model(batch | {"coord": batch["coord"].double() + 700})["seg_logits"], alone, 1e-4)


@torch.no_grad()
def test_points_of_one_cell_get_their_own_logits():
    model = build(**PYRAMID, in_channels=0).eval()
    coord = torch.tensor([[0.01, 0.01, 0.01], [0.01, 0.01, 0.08]])
    low, high = model(dict(coord=coord, offset=torch.tensor([2])))["seg_logits"]
    assert not torch.allclose(low, high, atol=1e-3)


@pytest.mark.parametrize("scene", [room(1), room(1).repeat(50, 1), room(200, (2, 2, 0)), room(200, (200, 200, 6))])
def test_degenerate_scenes_give_finite_results(scene, device):
    model = build(device, **PYRAMID, grid_size=0.02, stride=(2, 4))
    model(batch_of(scene, device=device, labelled=True))["loss"].backward()
    assert has_finite_gradients(model)
    assert model.eval()(batch_of(scene, device=device))["seg_logits"].isfinite().all()


def test_mixed_precision_follows_float32_far_from_the_grids_origin(device, assert_near):
    model = build(device, **PYRAMID).eval()
    batch = batch_of(torch.cat([room(3), room(200) + torch.tensor([300, 300, 0])]), device=device, labelled=True)
    with torch.autocast(device.type, torch.bfloat16):
        output = model(batch)
    output["loss"].backward()
    assert has_finite_gradients(model)
    assert_near(output["seg_logits"], model(batch)["seg_logits"], 0.1)


def test_automatic_heights_are_for_outdoor_grids():
    assert [build(heights="auto", grid_size=size).backbone.heights for size in (0.06, 0.2)] == [(), (1, 4, 16)]


@both_layers
@torch.no_grad()
def test_a_point_gives_a_point_and_a_dict_a_tensor(options):
    backbone, batch = build(**options).backbone.eval(), batch_of(room(90), room(30), labelled=True)
    given = Point(batch)
    point = backbone(given)
    assert type(point) is Point and "pooling_parent" not in point and given["feat"] is batch["feat"]
    assert torch.equal(point["feat"], backbone(batch)) and point["segment"] is batch["segment"]
    assert torch.equal(build(**options, return_point=True).backbone.eval()(batch).feat, point["feat"])
    assert torch.equal(build(**options, return_point=False).backbone.eval()(given), point["feat"])


@both_layers
@torch.no_grad()
def test_an_encoder_gives_its_hierarchy(options):
    backbone, batch = build(**options, enc_mode=True).backbone.eval(), batch_of(room(300), room(40))
    point = backbone(Point(batch, origin_coord=batch["coord"] + 1, grid_size=0.1, condition="ScanNet"))
    assert joined_features(point).shape == (340, sum(TINY["enc_channels"])) and point["grid_size"] == 0.4
    means = [cloud.mean(0) for cloud in point["feat"].tensor_split(point["offset"][:-1])]
    torch.testing.assert_close(torch.stack(means), backbone(batch))
    for size in 0.4, 0.2:
        parent, inverse = point["pooling_parent"], point["pooling_inverse"]
        assert torch.equal(point["batch"][inverse], parent["batch"]) and point["condition"] == "ScanNet"
        assert (point["coord"][inverse] - parent["coord"]).abs().max() < size
        torch.testing.assert_close(point["origin_coord"], point["coord"] + 1)
        point = parent
    assert point["coord"] is batch["coord"] and "pooling_parent" not in point


def test_a_segmentor_probes_all_the_levels_of_an_encoder():
    model = build(enc_mode=True)
    model(batch_of(room(100), labelled=True))["loss"].backward()
    assert model.seg_head.in_features == sum(TINY["enc_channels"]) and has_finite_gradients(model)


def test_the_mask_token_hides_features():
    backbone, batch = build(mask_token=True).backbone.eval(), batch_of(room(100))
    batch["mask"] = torch.arange(100) < 30
    changed = batch | {"feat": batch["feat"] + batch["mask"][:, None]}
    assert torch.equal(backbone(batch), backbone(changed))
    assert not torch.equal(backbone(batch), backbone(batch | {"mask": torch.zeros(100, dtype=torch.bool)}))
    backbone(batch).square().sum().backward()
    assert backbone.mask_token.grad.all()
    with pytest.raises(InputError, match="100 booleans"):
        backbone(batch | {"mask": torch.zeros(100)})


@both_layers
def test_a_data_set_trains_only_its_own_norms(options):
    model, batch = build(**options, pdnorm_conditions=("A", "B")), batch_of(room(100), room(50), labelled=True)
    model(batch | {"condition": ["B", "B"]})["loss"].backward()
    norms = [module.norms for module in model.modules() if isinstance(module, ConditionalNorm)]
    assert len(norms) > 10 and all(a.weight.grad is None and b.weight.grad is not None for a, b in norms)
    for wrong in {}, {"condition": "C"}, {"condition": ["A", "B"]}:
        with pytest.raises(InputError, match="norms for each of A, B"):
            model(batch | wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(layer="edge"), "convolution, neighbour"),
        (dict(heights=(4, 3)), "powers of two"),
        (dict(in_channels=0), "at least 1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        build(**options)


@needs_pointcept
@in_pointcept
def test_pointcepts_segmentors_take_the_backbone():
    from pointcept.models import build_model

    batch, backbone = batch_of(room(100), room(20)), TINY | {"num_classes": 5}
    theirs = build_model(dict(type="DefaultSegmentor", backbone=backbone)).eval()
    ours = dm3d_plugin.build_model(dict(type="DM3DSegmentor", backbone=backbone)).eval()
    ours.load_state_dict(theirs.state_dict())
    assert theirs(batch)["seg_logits"].shape == (120, 5)
    assert torch.equal(theirs(batch)["seg_logits"], ours(batch)["seg_logits"])
    with pytest.raises(InputError, match=r"Set model\.backbone\.num_classes"):
        dm3d_plugin.build_model(dict(type="DefaultSegmentor", backbone=TINY))

    probe = dict(num_classes=5, backbone_out_channels=40, backbone=TINY | {"enc_mode": True})
    theirs, ours = (build_model(dict(type=kind, **probe)).eval() for kind in ("DefaultSegmentorV2", "DM3DSegmentor"))
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(theirs(batch)["seg_logits"], ours(batch)["seg_logits"])
