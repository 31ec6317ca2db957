import os
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import dm3d_plugin
from dm3d_plugin.config.load import find_config, read_config, shipped_configs
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.errors import InputError
from tests.host.harness import in_pointcept, needs_pointcept
from tests.support import ROOT, TINY_DEMO, TINY_MODELNET, TINY_SHAPENETPART, dm3d, read_metrics

pytestmark = needs_pointcept


@in_pointcept
def test_our_loader_resolves_every_shipped_config_as_pointcepts_does():
    from pointcept.utils.config import Config

    for name, path in shipped_configs().items():
        assert read_config(path) == Config.fromfile(str(path))._cfg_dict.to_dict(), name


@in_pointcept
def test_models_are_registered_and_placeholders_do_not_outlive_the_import():
    from pointcept.models import build_model

    model = build_model(load_config("demo", TINY_DEMO).model.to_dict())
    assert type(model).__name__ == "DM3DPartSegmentor"
    assert not [name for name, module in sys.modules.items() if type(module).__name__ == "_Placeholder"]
    pointops = sys.modules["pointcept.datasets.modelnet"].pointops
    if "pointops" not in sys.modules:
        with pytest.raises(InputError, match="pointops is not installed"):
            pointops.farthest_point_sampling()


@in_pointcept
def test_a_spawned_rank_imports_the_plugin_by_receiving_the_config():
    from pointcept.utils.config import Config

    pickled = bytes(ForkingPickler.dumps(Config.fromfile(str(find_config("demo")))))
    code = (
        "import pickle, sys; cfg = pickle.load(sys.stdin.buffer); from pointcept.models.builder import MODELS; "
        "sys.exit(MODELS.get(cfg.model.type) is None)"
    )
    subprocess.run([sys.executable, "-c", code], input=pickled, cwd=ROOT, check=True)


@in_pointcept
def test_our_data_sets_are_pointcepts_and_take_its_transforms(shapenetpart, modelnet):
    from pointcept.datasets import ModelNetDataset, ShapeNetPartDataset, build_dataset

    transform = [
        dict(type="RandomScale", scale=[2, 2]),
        dict(type="ToTensor"),
        dict(type="Collect", keys=["coord", "name"]),
    ]
    (modelnet / "modelnet40_train_8192points_uniform.pth").write_text("never to be unpickled")
    for stock, arguments in (
        (ShapeNetPartDataset, dict(data_root=str(shapenetpart))),
        (ModelNetDataset, dict(data_root=str(modelnet), class_names=["airplane", "flower_pot", "xbox"])),
    ):
        dataset = build_dataset(dict(type=f"DM3D{stock.__name__}", transform=transform, loop=2, **arguments))
        assert isinstance(dataset, stock)
        first, again = dataset[0], dataset[len(dataset) // 2]
        assert torch.equal(first["coord"], again["coord"]) and first["name"] == again["name"]
        assert torch.equal(first["coord"], 2 * torch.from_numpy(dataset.get_data(0)["coord"]))


@in_pointcept
def test_both_engines_train_to_the_same_weights(modelnet, tmp_path):
    for engine in ("pointcept", "standalone"):
        assert (
            dm3d("train", "modelnet40", TINY_MODELNET, engine=engine, data=modelnet, out=tmp_path / f"{engine}'s") == 0
        )
        assert f"Engine: {engine}" in (tmp_path / f"{engine}'s/train.log").read_text().splitlines()[0]
    folders = [tmp_path / "pointcept's", tmp_path / "standalone's"]
    torch.testing.assert_close(*(dm3d_plugin.load(out / "model.safetensors").state_dict() for out in folders))
    assert read_metrics(folders[0])["confusion_matrix"] == read_metrics(folders[1])["confusion_matrix"]


@in_pointcept
def test_pointcepts_untouched_part_evaluator_gives_our_figures(shapenetpart, tmp_path):
    options = {**TINY_SHAPENETPART, "data_root": shapenetpart}
    stock = {**options, "hooks.3.type": "ShapeNetPartSegEvaluator", "batch_size_val": 1}
    assert dm3d("train", "shapenetpart", stock, engine="pointcept", out=tmp_path / "run") == 0
    weights = tmp_path / "run/model.safetensors"
    assert dm3d("test", "shapenetpart", options, engine="pointcept", weights=weights, out=tmp_path / "test") == 0
    ours = read_metrics(tmp_path / "test")
    assert read_metrics(tmp_path / "run")["cat_mIoU"] == pytest.approx(ours["class_miou"], abs=1e-6)
    assert f"{ours['instance_miou']:.4f}/{ours['class_miou']:.4f}" in (tmp_path / "run/train.log").read_text()


@in_pointcept
def test_pointcept_resumes_where_it_stopped(tmp_path):
    from dm3d_plugin.training.run import Run

    start_epoch = Run.start_epoch

    def stop_after_one(run):
        if run.epoch == 1:
            raise KeyboardInterrupt
        start_epoch(run)

    options = {**TINY_DEMO, "evaluate": False, "scheduler": dict(type="CosineAnnealingLR")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "start_epoch", stop_after_one)
        assert dm3d("train", "demo", options, engine="pointcept", out=tmp_path / "stopped") == 130
    assert dm3d("train", "demo", options, engine="pointcept", out=tmp_path / "stopped", resume=True) == 0
    assert dm3d("train", "demo", options, engine="pointcept", out=tmp_path / "whole") == 0
    assert read_metrics(tmp_path / "stopped")["training_loss"] == read_metrics(tmp_path / "whole")["training_loss"]


def test_a_wrong_pointcept_root_is_named(tmp_path):
    command = [sys.executable, "-c", "import dm3d_plugin.host"]
    process = subprocess.run(command, env=os.environ | {"POINTCEPT_ROOT": str(tmp_path)}, cwd=ROOT, capture_output=True)
    assert b"which is not a clone" in process.stderr
