import shutil

import numpy as np
import pytest
import torch

import dm3d_plugin
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.augment import Augmentation
from dm3d_plugin.data.batch import collate, to_device
from dm3d_plugin.data.readers.scannet import ScanNet
from dm3d_plugin.data.transforms import Collect, GridSample, prepare_batch
from dm3d_plugin.errors import InputError
from dm3d_plugin.evaluation.metrics import SceneIoU
from tests.scenes.data import HOST_SCENES, TINY_SCENE_BACKBONE, scene, write_scannet
from tests.support import dm3d, read_metrics

CPU = torch.device("cpu")


def scenes(count):
    rng = np.random.default_rng(1)
    return [scene(rng) for _ in range(count)]


def test_the_small_config_learns_and_scores_every_original_point(tmp_path):
    data, run = write_scannet(tmp_path / "data"), tmp_path / "run"
    for path in data.rglob("normal.npy"):
        path.unlink()
    options = {**TINY_SCENE_BACKBONE, "epoch": 12, "scheduler.warmup_epochs": 1, "optimizer.lr": 0.01}
    assert dm3d("train", "scannet_small", options, data=data, out=run) == 0
    trained = read_metrics(run)
    assert trained["points"] == sum((np.load(path) >= 0).sum() for path in data.glob("val/*/segment20.npy"))
    assert trained["miou_of_present_classes"] > 0.6 and (run / "predictions.png").is_file()
    model, reader = dm3d_plugin.load(run / "model.safetensors"), ScanNet(data, "val")
    batch = prepare_batch([reader.read(index) for index in range(3)], model.card.preprocessing, CPU)
    right = model(batch)["seg_logits"].argmax(1)[batch["inverse"]] == batch["origin_segment"]
    assert right.sum() / trained["points"] == pytest.approx(trained["accuracy"], abs=0.01)


def test_iou_is_over_all_classes_and_ignores_unlabelled_points():
    metric = SceneIoU({"names": list("abcd"), "ignore_index": 255}, CPU)
    batch = {
        "segment": torch.tensor([0, 1, 1]),
        "offset": torch.tensor([3]),
        "inverse": torch.tensor([0, 0, 1, 1, 2, 2]),
        "origin_segment": torch.tensor([0, 1, 1, 255, 1, -1]),
    }
    metric.update(batch, {"seg_logits": torch.eye(4)[:3]})
    results = metric.results()
    assert [row["iou"] for row in results["per_class"]] == [1 / 2, 1 / 3, None, None]
    assert (results["miou"], results["miou_of_present_classes"]) == pytest.approx((5 / 24, 5 / 12))
    assert (results["accuracy"], results["points"], results["samples"]) == (0.5, 4, 1)
    with pytest.raises(InputError, match="No point of the split has a label"):
        SceneIoU({"names": ["a"]}, CPU).results()


def test_inverse_finds_each_points_cell_in_a_batch():
    clouds, sample = scenes(3), GridSample(0.05, return_inverse=True)
    batch = collate([Collect()(sample(cloud)) for cloud in clouds])
    coord = np.concatenate([cloud["coord"] for cloud in clouds])
    kept = batch["coord"][batch["inverse"]].numpy()
    assert len(batch["coord"]) < len(coord)
    assert np.array_equal(np.floor(kept.astype(float) / 0.05), np.floor(coord.astype(float) / 0.05))


def test_map_coordinates_give_the_same_input_as_local_ones():
    (cloud,), steps = scenes(1), load_config("scannet_small").data.val.transform
    local = {**cloud, "coord": cloud["coord"].astype(np.float64)}
    mapped = {**cloud, "coord": local["coord"] + [2**19, 2**22, 2**8]}
    near, far = (prepare_batch([each], steps, CPU) for each in (local, mapped))
    assert torch.equal(near["inverse"], far["inverse"]) and torch.allclose(near["feat"], far["feat"], atol=1e-6)


def augmented(step, device):
    keys, clouds = ["color", "normal"], [{**cloud, "color": cloud["color"] / 255} for cloud in scenes(8)]
    batch = to_device(collate([Collect(feat_keys=keys)(cloud) for cloud in clouds]), device)
    torch.manual_seed(0)
    return batch, Augmentation([step], keys)(batch)


def test_a_crop_is_a_ball_that_keeps_labels_with_their_points(device):
    before, after = augmented(dict(type="DM3DCrop", count=200), device)
    assert after["sizes"] == tuple(min(size, 200) for size in before["sizes"]) != before["sizes"]
    assert after["offset"].tolist() == np.cumsum(after["sizes"]).tolist()
    labelled = after["segment"] >= 0
    assert torch.equal(after["feat"][labelled, 5].long(), after["segment"][labelled])
    _, small = augmented(dict(type="DM3DCrop", count=8), device)
    assert max(torch.pdist(cloud).max() for cloud in small["coord"].split(8)) < 0.35


def test_a_flip_mirrors_normals_with_their_points(device):
    before, after = augmented(dict(type="DM3DFlip"), device)
    sign = after["coord"][:, 0] / before["coord"][:, 0]
    assert sign.unique().tolist() == [-1, 1] and torch.equal(after["coord"][:, 1:], before["coord"][:, 1:])
    assert torch.equal(after["feat"][:, 3], sign * before["feat"][:, 3])


def test_colour_jitter_changes_only_the_colour(device):
    before, after = augmented(dict(type="DM3DColorJitter", brightness=0, tint=0.1), device)
    assert 0.01 < (after["feat"] - before["feat"]).abs().max() < 0.1001
    assert torch.equal(after["feat"][:, 3:], before["feat"][:, 3:])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda room: (room / "color.npy").unlink(), "has no val/val_room0/color.npy"),
        (lambda room: shutil.rmtree(room.parent), "has no val/"),
        (lambda room: (room / "coord.npy").write_bytes(b""), "coord.npy is damaged"),
        (lambda room: np.save(room / "coord.npy", np.array([{}])), "coord.npy is damaged"),
        (lambda room: np.save(room / "color.npy", np.zeros((5, 3))), r"color.npy is \(5, 3\)"),
        (lambda room: np.save(room / "segment20.npy", np.load(room / "segment20.npy") + 30), "the label 29"),
    ],
)
def test_a_bad_scannet_folder_is_named(damage, message, tmp_path):
    damage(write_scannet(tmp_path) / "val" / "val_room0")
    with pytest.raises(InputError, match=message):
        ScanNet(tmp_path, "val").read(0)


@pytest.mark.parametrize("name", HOST_SCENES)
def test_ptv3s_recipes_say_that_they_need_pointcept(name, monkeypatch):
    monkeypatch.delenv("POINTCEPT_ROOT", raising=False)
    monkeypatch.setattr("dm3d_plugin.config.host_configs.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"needs Pointcept.*POINTCEPT_ROOT"):
        load_config(name)
