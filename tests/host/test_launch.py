import signal

import pytest
import torch
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DistributedSampler

from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from tests.host.harness import (
    finish,
    in_pointcept,
    loopback_url,
    needs_pointcept,
    pointcept_root,
    run_patched,
    start_patched,
)
from tests.support import ROOT, TINY_DEMO, TINY_SHAPENETPART, as_options, command_line, dm3d, read_metrics

pytestmark = needs_pointcept

WITHOUT_CHANCE = {
    **TINY_DEMO,
    **{"augment": [], "model.head.dropout": 0.0, "model.backbone.drop_path": 0},
    **{"epoch": 16, "eval_interval": 2, "batch_size": 16, "batch_size_val": 6},
    **{"data.train.count": 32, "data.val.count": 13, "data.test.count": 13},
}


def in_the_order_of_two_ranks(sampler, order=DistributedSampler.__iter__):
    """Each 16 samples as the first rank's batch and then the second's, since BatchNorm sees one at a time."""
    return iter(torch.tensor(list(order(sampler))).view(-1, 8, 2).mT.flatten().tolist())


def test_two_ranks_stop_when_told_resume_as_two_machines_and_score_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("DM3D_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("START_RANKS_BY", "fork")  # which spares each rank its imports
    out = tmp_path / "two"
    words = [ROOT / "tools/train.py", *command_line("train", "demo", WITHOUT_CHANCE, engine="pointcept", out=out)[1:]]

    launcher = start_patched(*words, "--num-gpus", 2, "--dist-url", loopback_url())
    next(line for line in launcher.stdout if "Epoch 3/16" in line)
    launcher.send_signal(signal.SIGTERM)
    error = finish(launcher, status=130)
    assert "--resume" in error and "Traceback" not in error
    assert read_metrics(out)["epoch"] < 16  # No rank trained on.

    cluster = "--resume", "--num-machines", 2, "--dist-url", loopback_url()
    for machine in [start_patched(*words, *cluster, "--machine-rank", rank) for rank in (0, 1)]:
        finish(machine)
    two = read_metrics(out)
    assert (two["epoch"], two["samples"], two["engine"]) == (16, 13, "pointcept")
    built = [path.stat().st_mtime for path in tmp_path.glob("cache/*/*/index.json")]
    assert len(built) == 2 and max(built) <= min(path.stat().st_mtime for path in out.glob("events.*"))

    assert dm3d("test", "demo", WITHOUT_CHANCE, weights=out / "model.safetensors", out=tmp_path / "scored") == 0
    monkeypatch.setattr(DistributedSampler, "__iter__", in_the_order_of_two_ranks)
    in_turn = {"batch_size": 8, "gradient_accumulation_steps": 2}
    assert dm3d("train", "demo", WITHOUT_CHANCE | in_turn, out=tmp_path / "one") == 0
    for score in "instance_miou", "class_miou":
        assert two[score] == pytest.approx(read_metrics(tmp_path / "scored")[score])
        assert two[score] == pytest.approx(read_metrics(tmp_path / "one")[score], abs=0.05)
    assert two["training_loss"] == pytest.approx(read_metrics(tmp_path / "one")["training_loss"], rel=0.01)


def test_a_loss_that_is_not_finite_is_one_message_with_the_samples_of_every_rank(tmp_path):
    options = {**TINY_DEMO, "optimizer.lr": 1e30, "scheduler.warmup_epochs": 0}
    words = command_line(
        "train", "demo", options, engine="pointcept", out=tmp_path, num_gpus=2, dist_url=loopback_url()
    )
    error = run_patched("dm3d", *words, status=1)
    assert "in epoch 1, step 2" in error and error.count("synthetic_train_") == 4 and "Traceback" not in error


@in_pointcept
def test_a_ranks_full_disk_is_reported_as_one():
    from dm3d_plugin.errors import lacks_room
    from dm3d_plugin.host import launch

    def fail(*_):
        raise ProcessRaisedException("Traceback:\n  ...\nOSError: [Errno 28] No space left on device: 'a.pth'\n", 0, 1)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="a.pth") as raised:
        patch.setattr(launch, "launch", fail)
        launch.Cluster(num_gpus=2).launch(print, load_config("demo"))
    assert lacks_room(raised.value)


def test_pointcepts_own_tools_run_a_flat_config(shapenetpart, tmp_path):
    flat, out, tools = tmp_path / "flat.py", tmp_path / "run", pointcept_root() / "tools"
    assert main(["config", "shapenetpart", "--out", str(flat), *as_options(TINY_SHAPENETPART)]) == 0
    options = {"save_path": out, "data_root": shapenetpart, "epoch": 3}
    run_patched(tools / "train.py", "--config-file", flat, *as_options(options))
    assert read_metrics(out)["epoch"] == 3 and "3 epochs of 1 batches" in (out / "train.log").read_text()
    weight = out / "model/model_last.pth"
    run_patched(tools / "test.py", "--config-file", out / "config.py", *as_options({"weight": weight}))
    assert read_metrics(out / "test/model_last")["instance_miou"] == pytest.approx(read_metrics(out)["instance_miou"])
