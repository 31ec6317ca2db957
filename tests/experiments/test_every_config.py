"""Every shipped config, shrunk, takes a training step and an evaluation on tiny data in its data set's layout."""

import math
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from dm3d_plugin.config.load import shipped_configs
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.training import standalone
from tests.experiments.shrinking import tiny_options
from tests.host.harness import in_pointcept, needs_pointcept
from tests.host.pipelines import PIPELINES
from tests.scenes.data import HOST_SCENES

CONFIGS = [name for name in shipped_configs() if name not in PIPELINES]  # tests/host runs those
PEERS = ["shapenetpart_ptv3"]

needs_peers = pytest.mark.skipif(
    not all(map(find_spec, ("spconv", "timm", "torch_scatter"))),
    reason="PTv3 needs spconv, timm and torch-scatter: install a `peers` extra",
)


def shrunk(name, folder):
    return load_config(name, tiny_options(name, folder / "data") | {"seed": 0, "save_path": str(folder / "run")})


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


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in (*PEERS, *HOST_SCENES)])
def test_standalone(name, tmp_path):
    run = standalone.build_run(shrunk(name, tmp_path))
    step_and_evaluate(run, run.evaluate)


@needs_pointcept
@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_peers] if name in PEERS else []) for name in CONFIGS])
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
