"""Every shipped config, shrunk, takes a training step and an evaluation on tiny data in its data set's layout."""

import math
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from dm3d_plugin.training import standalone
from dm3d_plugin.training.config import find_config, read_config, shipped_configs
from dm3d_plugin.training.options import load_config
from tests.experiments.data import write_folds, write_own_files, write_scanobjectnn
from tests.host.harness import in_pointcept, needs_pointcept
from tests.scenes.data import HOST_SCENES, TINY_SCENE_BACKBONE, write_nuscenes, write_s3dis, write_scannet
from tests.support import TINY_BACKBONE, TINY_DECODER, TINY_DEMO, write_modelnet, write_shapenetpart

WRITERS = {
    "DM3DModelNetDataset": write_modelnet,
    "DM3DModelNetFewShotDataset": write_folds,
    "DM3DScanObjectNNDataset": write_scanobjectnn,
    "DM3DScanObjectNNHardestDataset": write_scanobjectnn,
    "DM3DShapeNetPartDataset": write_shapenetpart,
    "DM3DScanNetDataset": write_scannet,
    "ScanNetDataset": write_scannet,
    "S3DISDataset": write_s3dis,
    "NuScenesDataset": write_nuscenes,
    "DM3DClassFoldersDataset": write_own_files,
    "DM3DLabelledObjectsDataset": write_own_files,
    "DM3DLabelledScenesDataset": write_own_files,
}
TINY_PTV3 = dict(
    enc_depths=[1] * 5,
    enc_channels=[16] * 5,
    enc_num_head=[1] * 5,
    dec_depths=[1] * 4,
    dec_channels=[64, 16, 16, 16],
    dec_num_head=[1] * 4,
)
PEERS = ["shapenetpart_ptv3"]

needs_peers = pytest.mark.skipif(
    not all(map(find_spec, ("spconv", "timm", "torch_scatter"))),
    reason="PTv3 needs spconv, timm and torch-scatter: install a `peers` extra",
)


def shrunk(name, folder):
    written = read_config(find_config(name))
    backbone, dataset = written["model"]["backbone"], written["data"]["train"]["type"]
    options = {"data_root": str(WRITERS[dataset](folder / "data"))} if name != "demo" else dict(TINY_DEMO)
    if backbone["type"] == "DM3D-v1m1":
        options |= TINY_BACKBONE | (TINY_DECODER if "decoder" in backbone else {})
    elif backbone["type"] == "DM3D-v1m2":
        options |= TINY_SCENE_BACKBONE
    else:
        options |= {f"model.backbone.backbone.{key}": value for key, value in TINY_PTV3.items()}
    options |= {"augment.0.count": 32} if written["augment"] else {}
    return load_config(
        name, options | {"epoch": 1, "batch_size": 4, "num_worker": 0, "seed": 0, "save_path": str(folder / "run")}
    )


def step_and_evaluate(run, evaluate):
    without_gradient = {name for name, _ in run.model.named_parameters()}
    for name, parameter in run.model.named_parameters():
        parameter.register_hook(lambda _, name=name: without_gradient.discard(name))
    run.start_epoch()
    assert math.isfinite(run.step(next(iter(run.loader)), 0))
    assert not without_gradient  # DDP would stop at the second step
    assert all(torch.isfinite(parameter).all() for parameter in run.model.parameters())
    evaluate()
    assert run.results["samples"] > 0 and 0 <= run.best_value <= 1


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name not in (*PEERS, *HOST_SCENES)])
def test_standalone(name, tmp_path):
    run = standalone.build_run(shrunk(name, tmp_path))
    step_and_evaluate(run, run.evaluate)


@needs_pointcept
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_peers] if name in PEERS else []) for name in shipped_configs()]
)
@in_pointcept
def test_under_pointcept(name, tmp_path):
    from pointcept.engines.defaults import default_setup
    from pointcept.utils.events import EventStorage

    from dm3d_plugin.host.settings import PrintableConfig
    from dm3d_plugin.host.trainer import DM3DTrainer

    if name in PEERS:  # On a CPU, spconv asks for a CUDA stream, and adds a bias only in training mode.
        import_module("spconv.pytorch.conv").SparseConvolution.train = lambda layer, mode=True: layer
        import_module("spconv.pytorch.ops").get_current_stream = lambda: 0
    (tmp_path / "run").mkdir()
    trainer = DM3DTrainer(default_setup(PrintableConfig(shrunk(name, tmp_path).to_dict())))
    evaluator = next(hook for hook in trainer.hooks if type(hook).__name__.endswith("Evaluator"))
    with trainer.writer, EventStorage() as trainer.storage:
        evaluator.before_train()
        step_and_evaluate(trainer.run, evaluator.after_epoch)


def test_each_ablation_changes_only_the_backbone_and_none_repeats():
    base = load_config("modelnet40")
    backbones = [base.model.pop("backbone")]
    for name in (name for name in shipped_configs() if name.startswith("ablations/")):
        config = load_config(name)
        assert config.model.backbone not in backbones and config.save_path == f"exp/{name}"
        backbones.append(config.model.pop("backbone"))
        assert {**config, "save_path": base.save_path} == base
