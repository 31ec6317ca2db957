"""The configs that inherit PTv3's, under the real Pointcept."""

import numpy as np
import pytest
import torch

import dm3d_plugin
from dm3d_plugin.config.load import read_config
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.transforms import prepare_batch
from dm3d_plugin.models.weights import ModelCard
from tests.host.harness import in_pointcept, needs_pointcept, pointcept_root
from tests.scenes.data import HOST_SCENES, TINY_SCENE_BACKBONE, write_scannet
from tests.support import dm3d, read_metrics

pytestmark = needs_pointcept

TINY_RUN = {
    **TINY_SCENE_BACKBONE,
    "epoch": 8,
    "eval_interval": 4,
    "optimizer.lr": 0.05,
    "batch_size_val": 2,
    "batch_size": 4,
    "num_worker": 0,
    "seed": 0,
    "scheduler.pct_start": 0.5,
    "data.test.test_cfg.aug_transform": [[]],
}
LABELLED_POINTS = {"scannet": "val/*/segment20.npy", "s3dis": "Area_5/*/segment.npy"}


def labelled_points(name, data):
    if name == "nuscenes":
        return sum(np.count_nonzero(np.fromfile(path, np.uint8)) for path in data.glob("raw/val*_labels.bin"))
    return sum((np.load(path) >= 0).sum() for path in data.glob(LABELLED_POINTS[name]))


@pytest.mark.parametrize("name", HOST_SCENES)
def test_only_the_backbone_and_the_fixed_classes_differ_from_ptv3s(name):
    ours = load_config(name).to_dict()
    theirs = read_config(pointcept_root() / "configs" / name / "semseg-pt-v3m1-0-base.py")
    assert ours["model"].pop("backbone")["in_channels"] == theirs["model"].pop("backbone")["in_channels"]
    assert ours["model"]["criteria"][1] == theirs["model"]["criteria"][1] | {"type": "DM3DLovaszLoss"}
    ours["model"]["criteria"][1]["type"] = "LovaszLoss"
    assert (ours.pop("amp_dtype"), theirs.pop("amp_dtype")) == ("bfloat16", "float16")
    changed = {key for key in theirs.keys() - {"data_root"} if ours[key] != theirs[key]}
    assert changed == {"save_path", "eval_epoch", "enable_wandb", "scheduler", "param_dicts", "train", "test", "hooks"}
    assert ours["eval_interval"] == theirs["epoch"] // theirs["eval_epoch"]
    assert [ours["optimizer"]["lr"], ours["param_dicts"][0]["lr"]] == theirs["scheduler"]["max_lr"]
    assert load_config(name).model.backbone.grid_size == theirs["data"]["test"]["test_cfg"]["voxelize"]["grid_size"]


@pytest.mark.parametrize("name", HOST_SCENES)
@in_pointcept
def test_a_run_writes_weights_and_scores_and_a_test_never_reuses_predictions(name, tmp_path):
    data, run, out = HOST_SCENES[name](tmp_path / "data"), tmp_path / "run", tmp_path / "out"
    assert dm3d("train", name, TINY_RUN, engine="pointcept", data=data, out=run) == 0
    trained, voted = read_metrics(run), read_metrics(run / "test" / "model")
    for results in trained, voted:
        assert (results["samples"], results["points"]) == (3, labelled_points(name, data))
    assert trained["epoch"] == 8 and trained["miou"] > 0
    assert f"/allAcc {trained['miou']:.4f}/" in (run / "train.log").read_text()  # Pointcept's own figure
    assert type(dm3d_plugin.load(run / "model.safetensors")).__name__ == "DM3DSegmentor"
    (out / "result").mkdir(parents=True)
    for path in run.glob("test/model/result/*_pred.npy"):
        np.save(out / "result" / path.name, np.full_like(np.load(path), 5))
    assert dm3d("test", name, TINY_RUN, engine="pointcept", data=data, weights=run / "model.safetensors", out=out) == 0
    assert read_metrics(out)["accuracy"] == pytest.approx(voted["accuracy"], abs=0.1) and voted["accuracy"] > 0.2
    assert f"mIoU/mAcc/allAcc {read_metrics(out)['miou']:.4f}" in (out / "test.log").read_text()


@pytest.mark.parametrize("name", HOST_SCENES)
@in_pointcept
def test_the_card_reproduces_the_hosts_input(name, tmp_path):
    from pointcept.datasets import build_dataset

    config = load_config(name, {"data_root": str(HOST_SCENES[name](tmp_path))})
    dataset = build_dataset(config.data.val)
    raw = dataset.get_data(0)
    ours = prepare_batch([raw], ModelCard.from_config(config.to_dict()).preprocessing, torch.device("cpu"))
    theirs = dataset[0]
    assert torch.equal(ours["grid_coord"][ours["inverse"]], theirs["grid_coord"][theirs["inverse"]])
    alone = ours["inverse"].bincount()[ours["inverse"]] == 1  # elsewhere Pointcept draws a point at random
    assert alone.sum() > 20
    assert torch.allclose(ours["feat"][ours["inverse"][alone]], theirs["feat"][theirs["inverse"][alone]])


@in_pointcept
def test_rates_follow_the_options_and_no_collect_loops_over_points(tmp_path):
    from pointcept.engines.defaults import default_setup

    from dm3d_plugin.data.transforms import Collect
    from dm3d_plugin.host.datasets import build_dataset
    from dm3d_plugin.host.settings import PrintableConfig
    from dm3d_plugin.host.trainer import DM3DTrainer

    paths = {"data_root": str(write_scannet(tmp_path / "data")), "save_path": str(tmp_path / "run")}
    config = load_config("scannet", {**TINY_RUN, **paths, "optimizer.lr": 0.1})
    trainer = DM3DTrainer(default_setup(PrintableConfig(config.to_dict())))
    trainer.writer.close()
    assert [group["max_lr"] for group in trainer.optimizer.param_groups] == [0.1, 0.1, 0.0006, 0.0006]
    for steps in trainer.train_loader.dataset.transform, build_dataset(config.data.test).post_transform:
        assert type(steps.transforms[-1]) is Collect
    batch = next(iter(trainer.train_loader))
    trainer.model(batch)["loss"].backward()
    assert all(parameter.grad is not None for parameter in trainer.model.parameters())


@in_pointcept
def test_an_empty_folder_and_scans_without_normals_are_named(tmp_path):
    from dm3d_plugin.errors import InputError
    from dm3d_plugin.host.datasets import build_dataset

    config = load_config("scannet", {"data_root": str(tmp_path)})
    with pytest.raises(InputError, match="no samples"):
        build_dataset(config.data.train)
    for path in write_scannet(tmp_path).rglob("normal.npy"):
        path.unlink()
    with pytest.raises(InputError, match="lacks 'normal'"):
        build_dataset(config.data.train)


@in_pointcept
def test_an_info_file_of_nuscenes_runs_no_code(tmp_path):
    from dm3d_plugin.errors import InputError
    from dm3d_plugin.host.datasets import build_dataset

    config = load_config("nuscenes", {"data_root": str(HOST_SCENES["nuscenes"](tmp_path))})
    (tmp_path / "info/nuscenes_infos_10sweeps_val.pkl").write_text(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    with pytest.raises(InputError, match=r"val\.pkl cannot be read: it holds a os\.mkdir"):
        build_dataset(config.data.val)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("has_inverse", [True, False])
@in_pointcept
def test_ranks_take_equal_steps_and_count_each_point_once(has_inverse, tmp_path):
    from pointcept.models.losses import LovaszLoss

    from dm3d_plugin.data.dataset import evaluation_loader
    from dm3d_plugin.host.datasets import build_dataset
    from dm3d_plugin.host.scenes import _EvenSteps

    split = load_config("scannet", {"data_root": str(write_scannet(tmp_path))}).data.val
    if not has_inverse:
        split.transform = [{"type": "ToTensor"}, {"type": "Collect", "keys": ("coord", "segment")}]
    dataset, batches = build_dataset(split), []
    for rank in 0, 1:
        with pytest.MonkeyPatch.context() as patch:
            for module in "data.dataset", "host.scenes":
                patch.setattr(f"dm3d_plugin.{module}.rank_and_world", lambda rank=rank: (rank, 2))
            batches += _EvenSteps(evaluation_loader(dataset, 1, 0), -1)
    assert len(batches) == 4
    counted = [batch["origin_segment" if "inverse" in batch else "segment"] for batch in batches]
    assert sum((labels >= 0).sum() for labels in counted) == labelled_points("scannet", tmp_path)
    padding = batches[-1]["segment"]
    assert LovaszLoss("multiclass", ignore_index=-1)(torch.zeros(len(padding), 20), padding).item() > 0
