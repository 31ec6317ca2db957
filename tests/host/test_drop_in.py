"""DM3D among Pointcept's untouched classes and scripts. The Python comes from docs/pointcept.md."""

import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from dm3d_plugin.cli import main
from tests.experiments.data import write_scanobjectnn
from tests.host.harness import CPU_ONLY, in_pointcept, needs_pointcept, pointcept_root
from tests.support import ROOT, TINY_BACKBONE, TINY_DECODER, TINY_MODELNET, as_options, dm3d, read_metrics

EXAMPLES = dict(re.findall(r"```python\n# (.*?)\n(.*?)```", (ROOT / "docs/pointcept.md").read_text("utf-8"), re.S))
# The width stays the page's, so that the sizes around the backbone are tested too.
SHALLOW = {key: value for key, value in TINY_BACKBONE.items() if not key.endswith(".channels")}


def run_example(title):
    names = {}
    exec(EXAMPLES[title], names)
    return names


def train_with_stock_classes(path, options):
    """What Pointcept's tools/train.py does, returning its trainer."""
    from pointcept.engines.defaults import default_config_parser, default_setup
    from pointcept.engines.train import Trainer

    run = {"epoch": 1, "eval_epoch": 1, "batch_size": 3, "num_worker": 1, "enable_wandb": False}
    multiprocessing.set_start_method("fork", force=True)  # as in a process that was not itself spawned
    trainer = Trainer(default_setup(default_config_parser(str(path), run | options)))
    trainer.train()
    return trainer


def test_every_example_is_run_here():
    assert all(f'"{title}"' in Path(__file__).read_text() for title in EXAMPLES) and len(EXAMPLES) == 3


@needs_pointcept
def test_a_new_scene_config_takes_one_call():
    config = run_example("matterport.py")
    assert config["model"]["backbone"] == {"type": "DM3D-v1m2", "in_channels": 6, "grid_size": 0.02}
    assert (config["epoch"], config["train"]["type"], config["data"]["num_classes"]) == (100, "DM3DTrainer", 21)


@needs_pointcept
@in_pointcept
def test_the_ptv3_config_becomes_a_dm3d_one(modelnet, tmp_path):
    stock = pointcept_root() / "configs/modelnet40/cls-ptv3-v1m1-0-base.py"
    (tmp_path / "cls-dm3d.py").write_text(EXAMPLES["cls-dm3d.py"].replace(stock.name, str(stock)))
    options = {**SHALLOW, "save_path": str(tmp_path / "run"), "test.num_repeat": 1}
    for split in ("train", "val", "test"):  # Its sampling needs a compiled extension.
        options |= {f"data.{split}.data_root": str(modelnet), f"data.{split}.uniform_sampling": False}
    # Its voting tester crashes on a score of zero, so the model must tell these three classes apart.
    options |= {"epoch": 6, "model.num_classes": 3, "data.num_classes": 3, "optimizer.lr": 1e-3}
    for key in ("data.names", "data.train.class_names", "data.val.class_names", "data.test.class_names"):
        options[key] = ["airplane", "flower_pot", "xbox"]
    trainer = train_with_stock_classes(tmp_path / "cls-dm3d.py", options | {"seed": 0})
    assert (type(trainer.model).__name__, type(trainer.model.backbone).__name__) == (
        "DefaultClassifier",
        "ObjectBackbone",
    )
    assert trainer.comm_info["current_metric_name"] == "allAcc" and 0 < trainer.best_metric_value <= 1
    assert (tmp_path / "run/model/model_best.pth").is_file()


@needs_pointcept
@in_pointcept
def test_under_the_default_segmentor(tmp_path):
    for split in ("train", "val"):
        for index in range(3):
            (folder := tmp_path / f"{split}/cloud{index}").mkdir(parents=True)
            coord = np.random.default_rng(index).normal(size=(50 + index, 3))
            for name, array in dict(coord=coord, normal=coord, segment=coord[:, 1] > 0).items():
                np.save(folder / name, array)
    collect = dict(type="Collect", keys=("coord", "segment"), feat_keys=("coord", "normal"))
    transform = [dict(type="NormalizeCoord"), dict(type="RandomFlip"), dict(type="ToTensor"), collect]
    split = dict(type="DefaultDataset", data_root=str(tmp_path), transform=transform)
    data = dict(num_classes=50, ignore_index=-1, names=list(map(str, range(50))))
    backbone = dict(type="DM3D-v1m1", in_channels=6, channels=384, depth=4)
    criteria = [dict(type="CrossEntropyLoss", loss_weight=1.0, ignore_index=-1)]
    settings = dict(
        _base_=[str(pointcept_root() / "configs/_base_/default_runtime.py")],
        model=dict(
            type="DefaultSegmentorV2", num_classes=50, backbone_out_channels=384, backbone=backbone, criteria=criteria
        ),
        optimizer=dict(type="AdamW", lr=1e-3),
        scheduler=dict(type="CosineAnnealingLR"),
        hooks=[dict(type="InformationWriter"), dict(type="SemSegEvaluator")],
        data=dict(data, train=dict(split, split="train"), val=dict(split, split="val")),
    )
    lines = "".join(f"{key} = {value!r}\n" for key, value in settings.items())
    (tmp_path / "seg.py").write_text(lines)
    trainer = train_with_stock_classes(
        tmp_path / "seg.py", SHALLOW | TINY_DECODER | {"save_path": str(tmp_path / "run")}
    )
    assert type(trainer.model).__name__ == "DefaultSegmentorV2" and trainer.comm_info["current_metric_name"] == "mIoU"
    assert all(parameter.grad.isfinite().all() for parameter in trainer.model.parameters())


@needs_pointcept
@in_pointcept
def test_the_point_block_keeps_the_order_of_rows_and_the_clouds_apart():
    from pointcept.models import build_model

    example = run_example("In a PointSequential")
    assert example["features"].shape == (300, 48)
    Point, block = example["Point"], build_model(dict(type="DM3DPointBlock", channels=12, depth=2, grid_size=1e-3))
    coord, feat, rows = torch.rand(50, 3), torch.randn(50, 12), torch.randperm(30) + 20
    together = block.eval()(Point(coord=coord, feat=feat, offset=torch.tensor([20, 50]))).feat
    alone = block(Point(coord=coord[rows], feat=feat[rows], offset=torch.tensor([30]))).feat
    torch.testing.assert_close(alone, together[rows])
    assert not torch.allclose(together, feat)


@needs_pointcept
@in_pointcept
def test_the_voxel_adapter_gives_each_point_its_cells_features():
    from dm3d_plugin.host.voxels import DM3DVoxelAdapter

    adapter, seen = DM3DVoxelAdapter(dict(type="DM3DPointBlock", channels=6), grid_size=1, num_categories=3), []
    adapter.backbone.forward = lambda point: seen.append(point) or point
    coord = torch.tensor([[2.5, 0, 0], [0, 0, 0], [2.1, 0, 0], [7, 7, 7], [7.5, 7, 7]])
    feat = adapter({"coord": coord, "offset": torch.tensor([3, 5]), "cls_token": torch.tensor([2, 0])})
    assert torch.equal(feat, torch.cat([coord[[0, 1, 0, 3, 3]], torch.eye(3)[[2, 2, 2, 0, 0]]], 1))
    assert (seen[0]["offset"].tolist(), seen[0]["grid_coord"][:, 0].tolist()) == ([2, 3], [0, 2, 0])


@needs_pointcept
@in_pointcept
def test_scanobjectnn_serves_pointcepts_voting_tester(tmp_path):
    from pointcept.datasets import build_dataset
    from pointcept.utils.config import ConfigDict

    views = dict(aug_transform=[[dict(type="RandomScale")]] * 2, post_transform=[dict(type="DM3DCollect")])
    split = dict(data_root=str(write_scanobjectnn(tmp_path) / "main_split"), test_mode=True, test_cfg=views)
    sample = build_dataset(ConfigDict(type="DM3DScanObjectNNHardestDataset", **split))[0]
    assert (len(sample["voting_list"]), sample["category"].tolist(), sample["name"]) == (2, [14], "training-0")


@needs_pointcept
@in_pointcept
def test_scores_go_to_wandb_only_when_it_is_on(modelnet, tmp_path):
    wandb = MagicMock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", wandb)
        patch.setattr("pointcept.engines.train.wandb", wandb)
        patch.chdir(tmp_path)
        for enabled in (False, True):
            assert not wandb.mock_calls
            options, out = {**TINY_MODELNET, "enable_wandb": enabled}, str(enabled)  # Pointcept expects two parts.
            assert dm3d("train", "modelnet40", options, engine="pointcept", data=modelnet, out=out) == 0
    logged = [call.args[0] for call in wandb.log.call_args_list]
    assert wandb.init.call_count == 1 and any("train_batch/loss" in scalars for scalars in logged)
    assert {"val/accuracy": read_metrics(tmp_path / out)["accuracy"], "Epoch": 2} in logged


@needs_pointcept
def test_train_sh_runs_and_resumes_a_flat_config(modelnet, tmp_path):
    for name in ("scripts", "tools", "pointcept"):  # The script writes beside itself, so it runs through links.
        (tmp_path / name).symlink_to(pointcept_root().resolve() / name)
    flat = ["--data", str(modelnet), "--out", str(tmp_path / "configs/modelnet40/dm3d.py")]
    assert main(["config", "modelnet40", *flat, *as_options(TINY_MODELNET)]) == 0
    python = f"{sys.executable} {Path(__file__).with_name('cpu_patch.py')}"
    command = ["sh", "scripts/train.sh", "-p", python, "-g", "1", "-d", "modelnet40", "-c", "dm3d", "-n", "first"]
    out = tmp_path / "exp/modelnet40/first"
    for more, line in (([], "Epoch 2/2"), (["-r", "true"], "Resuming after epoch 2")):
        process = subprocess.run(
            command + more, cwd=tmp_path, env=os.environ | CPU_ONLY, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
        assert line in (out / "train.log").read_text() and read_metrics(out)["epoch"] == 2
