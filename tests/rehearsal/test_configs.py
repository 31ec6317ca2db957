"""Whole runs on emulated graphs end with the weights of plain runs."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dm3d_plugin.config.load import read_config, shipped_configs
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.fast_path import GRAPH
from dm3d_plugin.training import standalone
from dm3d_plugin.training.gradients import Replica
from dm3d_plugin.training.step import UPDATE_GRAPH
from tests.experiments.shrinking import tiny_options
from tests.host.harness import in_pointcept, needs_pointcept, without_cuda
from tests.rehearsal.emulation import emulated_card
from tests.rehearsal.steps import assert_same, batch_of, build_step, outcomes, train, with_exact_rates


def is_for_objects(path):
    with suppress(InputError):  # It inherits from Pointcept, which is absent.
        return read_config(path)["model"].get("backbone", {}).get("type") == "DM3D-v1m1"


OBJECT_CONFIGS = [name for name, path in shipped_configs().items() if is_for_objects(path)]
REPLAYED = {GRAPH: "passed", UPDATE_GRAPH: "passed"}


def pointcept_run(config):
    from pointcept.engines.defaults import default_setup

    from dm3d_plugin.host.settings import PrintableConfig
    from dm3d_plugin.host.trainer import DM3DTrainer

    trainer = DM3DTrainer(default_setup(PrintableConfig(config.to_dict())))
    trainer.writer.close()
    return trainer.run


def run_epochs(build_run, name, folder, stop, **options):
    """An epoch is here one update, from two batches."""
    options = {"epoch": 4, "gradient_accumulation_steps": 2, "compile": False, "evaluate": False, "seed": 0} | options
    out = folder / ("replayed" if options.get("cuda_graphs", True) else "plain")
    out.mkdir(exist_ok=True)
    run = build_run(load_config(name, tiny_options(name, folder / "data") | options | {"save_path": str(out)}))
    run.restore()
    with_exact_rates(run.step).batches_per_epoch = 2
    while run.epoch < stop:
        run.start_epoch()
        for index in range(2):
            run.step(next(iter(run.loader)), index)
    return run


def rehearse(build_run, name, folder):
    with emulated_card():
        replayed, plain = (run_epochs(build_run, name, folder, 3, cuda_graphs=each) for each in (True, False))
    assert outcomes(replayed.step) == REPLAYED, replayed.step.report()
    assert_same(replayed.model.state_dict(), plain.model.state_dict())


def rehearse_resuming(build_run, name, folder):
    with emulated_card():
        run_epochs(build_run, name, folder, 3, epoch=6).save()
        resumed = run_epochs(build_run, name, folder, 6, epoch=6, resume=True)
        plain = run_epochs(build_run, name, folder, 6, epoch=6, cuda_graphs=False)
    assert outcomes(resumed.step) == REPLAYED
    assert_same(resumed.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("name", OBJECT_CONFIGS)
@without_cuda
def test_standalone(name, tmp_path):
    rehearse(standalone.build_run, name, tmp_path)


@needs_pointcept
@pytest.mark.parametrize("name", OBJECT_CONFIGS)
@in_pointcept
def test_under_pointcept(name, tmp_path):
    rehearse(pointcept_run, name, tmp_path)


@pytest.mark.parametrize("name", ["modelnet40", "shapenetpart_plus"])
@without_cuda
def test_resuming_standalone(name, tmp_path):
    rehearse_resuming(standalone.build_run, name, tmp_path)


@needs_pointcept
@pytest.mark.parametrize("name", ["shapenetpart", "modelnet40_plus"])
@in_pointcept
def test_resuming_under_pointcept(name, tmp_path):
    rehearse_resuming(pointcept_run, name, tmp_path)


@needs_pointcept
@in_pointcept
def test_replays_follow_pointcepts_weight_decay_hook(tmp_path):
    from pointcept.engines.defaults import default_setup

    from dm3d_plugin.host.settings import PrintableConfig
    from dm3d_plugin.host.trainer import DM3DTrainer

    states = []
    for graphs in True, False:
        options = {"epoch": 2, "cuda_graphs": graphs, "evaluate": False, "save_path": str(tmp_path / str(graphs))}
        config = load_config("demo", tiny_options("demo", tmp_path) | options)
        config.hooks.append(dict(type="WeightDecaySchedular", base_value=0.04, final_value=4.0))
        (tmp_path / str(graphs)).mkdir()
        with emulated_card():
            trainer = DM3DTrainer(default_setup(PrintableConfig(config.to_dict())))
            with_exact_rates(trainer.run.step)
            trainer.train()
        assert outcomes(trainer.run.step) == ({GRAPH: "passed"} if graphs else {})
        assert trainer.optimizer.param_groups[0]["weight_decay"] > 3
        states.append(trainer.model.state_dict())
    assert_same(*states)


def one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    options, batches = {"gradient_accumulation_steps": 2}, lambda index: batch_of(2 * index + rank)
    with emulated_card():
        replayed = train(step := build_step(options, Replica), batch_of=batches)
        plain = train(
            build_step(options, lambda m: DistributedDataParallel(m, broadcast_buffers=False)), batch_of=batches
        )
        alone = train(build_step(options), batch_of=batches)
    assert outcomes(step) == REPLAYED
    assert_same(replayed, plain)
    assert not torch.equal(plain["head.4.weight"], alone["head.4.weight"])
    dist.destroy_process_group()


@without_cuda
def test_two_ranks_on_graphs_end_with_the_weights_of_plain_ddp(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.start_processes(one_rank, (tmp_path,), nprocs=2, start_method="fork")
