import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.training.folder import RunFolder
from tests.support import ROOT, TINY_DEMO, TINY_MODELNET, TINY_PYRAMID, TINY_RUN, dm3d, read_metrics


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert dm3d("train", "demo", TINY_DEMO, out=out) == 0
    return out


@pytest.fixture
def refused(capsys):
    """Checks that a command ended with one line that holds these words, and had not begun to train."""

    def check(status, *words):
        printed = capsys.readouterr()
        assert status == 1 and printed.err.count("\n") == 1 and "Epoch" not in printed.out
        assert all(word in printed.err for word in words), printed.err

    return check


def test_a_runs_folder(finished):
    log = (finished / "train.log").read_text().splitlines()
    assert "Engine: standalone (--engine standalone was given)" in log[0]
    assert "instance mIoU" in log[-1] and "synthetic" in log[-1]
    metrics = read_metrics(finished)
    assert 0 < metrics["instance_miou"] <= metrics["best"]["instance_miou"] <= 1
    assert metrics["epoch"] == 2 and metrics["training_seconds"] > 0
    assert (finished / "predictions.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(finished)).Reload()
    assert events.Scalars("val/class_miou")[-1].value == pytest.approx(metrics["class_miou"])


def test_the_runs_own_config_scores_its_weights_again(finished, tmp_path, refused):
    test = dict(config=finished / "config.py", weights=finished / "model.safetensors")
    assert dm3d("test", options={"batch_size_test": 1}, out=tmp_path, **test) == 0
    assert read_metrics(tmp_path)["instance_miou"] == pytest.approx(read_metrics(finished)["instance_miou"])
    refused(dm3d("test", out=tmp_path, **test), "earlier results")
    refused(dm3d("test", out=finished, overwrite=True, **test), "training run's folder")


def test_results_are_replaced_only_when_asked_and_only_by_a_run_that_starts(tmp_path, refused, capsys):
    assert dm3d("train", "demo", TINY_DEMO, out=tmp_path) == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*") if path.suffix != ".log"}
    capsys.readouterr()
    refused(dm3d("train", "demo", TINY_DEMO, out=tmp_path), "--resume", "--overwrite")
    refused(dm3d("train", "shapenetpart", out=tmp_path, data=tmp_path / "none", overwrite=True), "not a folder")
    refused(dm3d("train", "demo", out=tmp_path, weights=tmp_path / "model.safetensors", overwrite=True), "would delete")
    assert all(path.read_bytes() == content for path, content in before.items())
    assert dm3d("train", "demo", {**TINY_DEMO, "epoch": 1}, out=tmp_path, overwrite=True) == 0
    assert read_metrics(tmp_path)["epoch"] == load_config(tmp_path / "config.py").epoch == 1
    assert (tmp_path / "notes.txt").exists() and len(list(tmp_path.glob("events.*"))) == 1


def test_a_config_of_the_users_and_a_busy_folder_are_left_alone(tmp_path, refused):
    assert main(["config", "demo", "--out", str(tmp_path / "config.py")]) == 0
    refused(main(["config", "modelnet40", "--out", str(tmp_path / "config.py")]), "exists already")
    refused(dm3d("train", tmp_path / "config.py", out=tmp_path), "would replace")
    refused(dm3d("train", tmp_path / "config.py", out=tmp_path, resume=True), "would replace")
    with RunFolder(tmp_path / "busy").lock():
        refused(dm3d("train", "demo", out=tmp_path / "busy"), "Another run")


def test_bad_input_gets_one_message(finished, modelnet, tmp_path, refused):
    out, weights = tmp_path / "out", finished / "model.safetensors"
    refused(dm3d("train", "demo", out=out, resume=True), "no run to resume")
    refused(dm3d("train", "nonesuch", out=out), "shapenetpart_small")
    refused(dm3d("train", "shapenetpart", out=out, data=modelnet), "synsetoffset2category.txt", "https://")
    refused(dm3d("train", "modelnet40", out=out, data=tmp_path / "none"), "modelnet40_train.txt", "https://")
    refused(dm3d("train", "demo", out=out, data=modelnet), "reads no data folder")
    for key in ("model.backbone.dept", "optimizer.rate", "scheduler.warmup", "augment.1.lo"):
        refused(dm3d("train", "demo", {**TINY_DEMO, key: 1}, out=out), key.rpartition(".")[2])
    refused(dm3d("train", "demo", {**TINY_DEMO, "optimizer.lr": "fast"}, out=out), "fast")
    refused(dm3d("train", "demo", out=out, num_gpus=2), "Pointcept")
    refused(dm3d("train", "demo", out=out, weights=tmp_path / "none.pth"), "no weights file")
    refused(dm3d("train", "modelnet40", {**TINY_MODELNET, "batch_size": 1}, out=out, data=modelnet), "BatchNorm")
    refused(dm3d("test", "demo"), "--weights")
    refused(dm3d("test", "demo", weights=weights), "does not match")
    (modelnet / "xbox/xbox_0006.txt").write_text("1,nan,1,0,0,0\n")
    refused(dm3d("train", "modelnet40", TINY_MODELNET, out=out, data=modelnet), "xbox_0006.txt", "NaN")


def test_fine_tuning_says_what_was_loaded(finished, modelnet, tmp_path):
    flags = dict(out=tmp_path / "out", data=modelnet, weights=finished / "model.safetensors")
    assert dm3d("train", "modelnet40_plus_small", {**TINY_PYRAMID, **TINY_RUN, "evaluate": False}, **flags) == 0
    assert "stay random: backbone.widen.linear, backbone.widen.norm, head" in (tmp_path / "out/train.log").read_text()


def test_help_and_configs_need_no_torch():
    code = "import sys; from dm3d_plugin.cli import main; main(['config']); sys.exit('torch' in sys.modules)"
    listing = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "shapenetpart_small" in listing
