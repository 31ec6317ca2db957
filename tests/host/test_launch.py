import pytest

from dm3d_plugin.cli import main
from tests.host.harness import needs_pointcept, pointcept_root, run_patched
from tests.support import TINY_DEMO, TINY_SHAPENETPART, as_options, command_line, dm3d, read_metrics

pytestmark = needs_pointcept


def test_two_ranks_build_the_cache_once_and_count_each_sample_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DM3D_CACHE", str(tmp_path / "cache"))
    options = {**TINY_DEMO, "gradient_accumulation_steps": 2, "batch_size_val": 3}
    run_patched("dm3d", *command_line("train", "demo", options, engine="pointcept", out=tmp_path / "run"), ranks=2)
    assert len(list((tmp_path / "cache").glob("*/*/index.json"))) == 2
    assert dm3d("test", "demo", options, weights=tmp_path / "run/model.safetensors", out=tmp_path / "alone") == 0
    two, one = read_metrics(tmp_path / "run"), read_metrics(tmp_path / "alone")
    assert (two["samples"], two["engine"]) == (5, "pointcept")
    assert (two["instance_miou"], two["class_miou"]) == pytest.approx((one["instance_miou"], one["class_miou"]))


def test_bad_input_on_spawned_ranks_is_one_message(tmp_path):
    words = command_line("train", "shapenetpart_small", engine="pointcept", data=tmp_path / "none", out=tmp_path)
    error = run_patched("dm3d", *words, ranks=2, status=1).stderr
    assert "is not a folder" in error and "Traceback" not in error


def test_pointcepts_own_tools_run_a_flat_config(shapenetpart, tmp_path):
    flat, out, tools = tmp_path / "flat.py", tmp_path / "run", pointcept_root() / "tools"
    assert main(["config", "shapenetpart", "--out", str(flat), *as_options(TINY_SHAPENETPART)]) == 0
    options = {"save_path": out, "data_root": shapenetpart, "epoch": 3}
    run_patched(tools / "train.py", "--config-file", flat, *as_options(options))
    assert read_metrics(out)["epoch"] == 3 and "3 epochs of 1 batches" in (out / "train.log").read_text()
    weight = out / "model/model_last.pth"
    run_patched(tools / "test.py", "--config-file", out / "config.py", *as_options({"weight": weight}))
    assert read_metrics(out / "test/model_last")["instance_miou"] == pytest.approx(read_metrics(out)["instance_miou"])
