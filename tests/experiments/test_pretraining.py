import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch._subclasses import FakeTensorMode

from dm3d_plugin import build_model, load
from dm3d_plugin.errors import InputError
from dm3d_plugin.evaluation.metrics import Reconstruction
from dm3d_plugin.models.weights import ModelCard, load_weights, save_weights
from tests.support import ROOT, TINY_MODELNET, dm3d, read_metrics

BACKBONE = dict(type="DM3D-v1m1", channels=12, depth=1, num_patches=10, patch_size=6, embed_channels=(4, 8, 8))


def autoencoder(**settings):
    torch.manual_seed(0)
    return build_model(dict(type="DM3DMaskedAutoencoder", backbone=BACKBONE, decoder_depth=1, **settings))


def batch_of(*clouds):
    return {"coord": torch.cat(clouds), "offset": torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)}


def test_the_loss_and_the_metric_are_the_squared_chamfer_distance():
    output = autoencoder().eval()(batch_of(torch.rand(50, 3), torch.rand(70, 3)))
    assert output["predicted_patches"].shape == output["true_patches"].shape == (2, 6, 6, 3)
    pairs = zip(*(output[key].detach().flatten(0, 1) for key in ("predicted_patches", "true_patches")), strict=True)
    squared = np.stack([cdist(predicted, true, "sqeuclidean") for predicted, true in pairs])
    assert output["loss"].item() == pytest.approx(squared.min(1).mean() + squared.min(2).mean(), rel=1e-5)
    metric = Reconstruction({}, "cpu")
    metric.update({}, output)
    assert metric.results()["chamfer_distance"] == pytest.approx(output["loss"].item(), rel=1e-5)
    half_right = torch.tensor([[[[0.0, 0, 0], [1, 0, 0]]]])
    metric = Reconstruction({}, "cpu")
    metric.update({}, {"predicted_patches": half_right, "true_patches": 0 * half_right})
    assert metric.results() == pytest.approx({"f_score": 2 / 3, "chamfer_distance": 0.5, "samples": 1})


def test_masks_are_random_in_training_and_fixed_in_evaluation():
    model, (first, second) = autoencoder(decoder_drop_path=0), torch.rand(2, 50, 3)
    assert model(batch_of(first))["loss"] != model(batch_of(first))["loss"]
    alone, beside = (model.eval()(batch_of(*clouds)) for clouds in ([first], [5 * second[:30], first]))
    torch.testing.assert_close(alone["predicted_patches"][0], beside["predicted_patches"][1])


def test_the_prediction_never_sees_a_masked_patch(monkeypatch):
    model, batch = autoencoder().eval(), batch_of(torch.rand(50, 3))
    before, patches = model(batch), model.backbone.patches
    is_masked = torch.arange(10)[:, None, None] >= model.visible
    monkeypatch.setattr(model.backbone, "patches", lambda *clouds: patches(*clouds) + is_masked)
    after = model(batch)
    assert torch.equal(before["predicted_patches"], after["predicted_patches"]) and after["loss"] != before["loss"]


def test_a_training_step_needs_no_values_from_the_device():
    """Fake tensors have none, so a read or a shape that depends on the data would raise."""
    model, batch = autoencoder(), batch_of(*torch.rand(2, 32, 3))
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        batch = {key: fake.from_tensor(value) for key, value in batch.items()}
        assert model.capturable and model({**batch, "points_per_cloud": 32})["loss"].shape == ()


def test_it_learns():
    model, batch = autoencoder(), batch_of(*torch.rand(4, 64, 3))
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(20):
        losses.append(model(batch)["loss"])
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("ratio", [0, 0.01, 1, 60])
def test_a_mask_that_hides_nothing_or_all_is_refused(ratio):
    with pytest.raises(InputError, match="mask_ratio"):
        autoencoder(mask_ratio=ratio)


def test_fine_tuning_starts_from_the_whole_backbone(modelnet, tmp_path):
    options = {**TINY_MODELNET, "epoch": 1}
    assert dm3d("train", "pretrain/modelnet40", options, data=modelnet, out=tmp_path / "pre") == 0
    assert read_metrics(tmp_path / "pre")["chamfer_distance"] > 0
    weights = tmp_path / "pre/model.safetensors"
    assert (
        dm3d("train", "modelnet40", {**options, "optimizer.lr": 0}, data=modelnet, weights=weights, out=tmp_path) == 0
    )
    backbones = [dict(load(path).backbone.named_parameters()) for path in (weights, tmp_path / "model.safetensors")]
    torch.testing.assert_close(*backbones)
    log = (tmp_path / "train.log").read_text()
    assert "stay random: head." in log and "not used: decoder" in log


def classifier(channels=48, classes=7):
    with np.load(ROOT / "tests/fixtures/classifier-small.npz") as golden:
        state = {
            key.removeprefix("weights/"): torch.tensor(golden[key]) for key in golden if key.startswith("weights/")
        }
    widths = [len(state[f"encoder.{layer}.weight"]) for layer in ("first_conv.0", "first_conv.3", "second_conv.0")]
    backbone = dict(type="DM3D-v1m1", channels=channels, depth=2, embed_channels=widths)
    head = dict(type="DM3DClsHead", num_classes=classes)
    return build_model(dict(type="DM3DClassifier", backbone=backbone, head=head)), state


def as_mamba3d(state):
    """Its pre-training has no deformable path, fusion or head, and other names for the class token."""
    ours = ("_d.", "A_d", "point_deform", "AttentiveAdaptiveFusion", "cls_head")
    kept = {key: value for key, value in state.items() if not any(word in key for word in ours)}
    return {key + "_pt" * key.startswith("cls_"): value for key, value in kept.items()}


def as_point_mae(state):
    kept = {key: value for key, value in as_mamba3d(state).items() if not {"lfa", "mixer"} & {*key.split(".")}}
    kept = {key: value for key, value in kept.items() if not key.startswith("cls_")}
    return kept | {"blocks.blocks.0.attn.qkv.weight": torch.zeros(144, 48)}


@pytest.mark.parametrize(
    ("convert", "prefix", "random"),
    [
        (dict, "module.", ["head.4."]),
        (as_mamba3d, "module.MAE_encoder.", ["head.", ".deform", "fusion.mix"]),
        (as_point_mae, "module.MAE_encoder.", ["head.", ".mixer.", ".local.", "class_"]),
    ],
)
def test_other_projects_checkpoints_fill_what_they_share(convert, prefix, random, tmp_path):
    model, state = classifier()
    tensors = {prefix + key: value for key, value in convert(state).items()} | {"module.mask_token": torch.zeros(48)}
    torch.save({"base_model": tensors, "epoch": 300, "metrics": {"acc": np.float64(1)}}, tmp_path / "theirs.pth")
    report = load_weights(model, tmp_path / "theirs.pth", partial=True)
    expected = {name for name, _ in model.named_parameters() if any(word in name for word in random)}
    assert set(report.left_random) & dict(model.named_parameters()).keys() == expected
    assert "mask_token" in report.unused and f"{report.fraction:.1%} of the parameters" in str(report)
    assert torch.equal(model.backbone.position[0].weight, state["pos_embed.0.weight"].float())


def test_a_file_that_hardly_fits_is_an_error(tmp_path):
    model, state = classifier(channels=384)
    torch.save({"base_model": state}, tmp_path / "narrow.pth")
    torch.save({"state_dict": {"backbone.norm.bias": torch.zeros(384)}}, tmp_path / "one.pth")
    torch.save({"state_dict": {"stem.weight": torch.zeros(3)}}, tmp_path / "none.pth")
    save_weights(tmp_path / "tiny.safetensors", autoencoder(), ModelCard({}))
    for name in ("narrow.pth", "one.pth", "none.pth", "tiny.safetensors"):
        with pytest.raises(InputError, match=f"{name} does not match the model"):
            load_weights(model, tmp_path / name, partial=True)
