"""Runs that are killed, interrupted or left without room, on both engines. Each victim is a forked process."""

import io
import json
import os
import random
import resource
import signal
import sys
from itertools import count

import torch

import dm3d_plugin
from dm3d_plugin.models.weights import read_checkpoint
from dm3d_plugin.training.run import Run
from tests.host.harness import in_pointcept, needs_pointcept, without_cuda
from tests.support import TINY_DEMO, dm3d, read_metrics

KILLS = 20
OPTIONS = {**TINY_DEMO, "epoch": 5, "data.train.count": 8, "optimizer.lr": 0.05}


def train(engine, out):
    return dm3d("train", "demo", OPTIONS, engine=engine, out=out, **({"resume": True} if out.exists() else {}))


def train_in_a_fork(engine, out, trap):
    """The exit status and standard error of a run that begins with `trap()`."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(writing, 2)
            sys.stdout, sys.stderr = io.StringIO(), open(2, "w", buffering=1)  # noqa: SIM115
            torch.set_num_threads(1)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
            trap()
            os._exit(train(engine, out))
        finally:
            os._exit(99)
    os.close(writing)
    with open(reading) as pipe:
        error = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), error


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after(seconds):
    signal.signal(signal.SIGALRM, die)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def kill_in_write(number):
    """With the file half written."""
    writes = count()

    def tear(descriptor):
        if next(writes) == number:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            die()

    os.fsync = tear


def before_epoch(number, action):
    def start_epoch(run, start=Run.start_epoch):
        start(run)
        if run.epoch == number:
            action()

    Run.start_epoch = start_epoch


def assert_every_file_opens(out):
    for path in out.rglob("[!.]*.pth"):
        assert read_checkpoint(path)["state_dict"]
    for path in out.glob("[!.]*.safetensors"):
        assert dm3d_plugin.load(path).card.class_names
    for path in out.glob("[!.]*.json"):
        assert json.loads(path.read_text())


def assert_ends_the_same(engine, out, whole):
    assert train(engine, out) == 0
    for name in "model_last.pth", "model_best.pth":
        ours, theirs = (read_checkpoint(each / "model" / name) for each in (out, whole))
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        assert [ours.get(key) for key in ("epoch", "scheduler", "best_metric_value")] == [
            theirs.get(key) for key in ("epoch", "scheduler", "best_metric_value")
        ]
    ours, theirs = (dm3d_plugin.load(each / "model.safetensors") for each in (out, whole))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.card == theirs.card
    assert all(read_metrics(out)[key] == read_metrics(whole)[key] for key in ("best", "instance_miou", "training_loss"))
    assert (out / "predictions.png").is_file() and not list(out.rglob("*.tmp.*"))


def survives_everything(engine, folder):
    torch.set_num_threads(1)
    whole, rng = folder / "whole", random.Random(0)
    assert train(engine, whole) == 0
    seconds = read_metrics(whole)["training_seconds"] / 6  # only spreads the kills over a run

    kills, runs = 0, count()
    out = folder / f"killed{next(runs)}"
    while kills < KILLS:
        moment, write = rng.uniform(0, seconds), rng.randrange(6)
        traps = lambda: kill_in_write(write), lambda: kill_after(moment)  # noqa: B023
        status, error = train_in_a_fork(engine, out, traps[kills % 2])
        assert status in (0, -signal.SIGKILL), error
        assert_every_file_opens(out)
        kills += status != 0
        if status == 0 or kills == KILLS:
            assert_ends_the_same(engine, out, whole)
            out = folder / f"killed{next(runs)}"

    out = folder / "stopped"
    for epoch, action, expected, words in (
        (2, lambda: os.kill(os.getpid(), signal.SIGINT), 130, "Interrupted"),
        (3, lambda: os.kill(os.getpid(), signal.SIGTERM), 130, "Interrupted"),
        (4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)), 1, "no room to write"),
    ):
        status, error = train_in_a_fork(engine, out, lambda: before_epoch(epoch, action))  # noqa: B023
        assert status == expected and words in error and "--resume" in error and error.count("\n") == 1, error
        assert read_checkpoint(out / "model/model_last.pth")["epoch"] == epoch - 1
        assert_every_file_opens(out)
    assert_ends_the_same(engine, out, whole)


@without_cuda
def test_the_standalone_engine(tmp_path):
    survives_everything("standalone", tmp_path)


@needs_pointcept
@in_pointcept
def test_pointcepts_engine(tmp_path):
    survives_everything("pointcept", tmp_path)
