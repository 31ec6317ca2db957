"""The wheel. tools/check_install.sh goes further: clean environments, a git URL, and the oldest Python and torch."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution

import trimesh

from dm3d_plugin.config.load import shipped_configs
from tests.support import ROOT, TINY_DEMO, command_line, read_metrics

COMPILED_ON_INSTALLING = ("mamba", "causal", "pointnet", "knn", "pointops", "spconv", "torch-scatter", "flash")


def test_the_wheel_is_pure_python_and_predicts_and_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in "dm3d_plugin", "configs":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    offline = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    shutil.rmtree(source)

    package = Distribution.at(next(site.glob("dm3d_plugin-*.dist-info")))
    assert "Tag: py3-none-any" in package.read_text("WHEEL")
    assert not [each for each in package.requires if "://" in each]
    assert not [each for each in package.requires if "extra" not in each and each.startswith(COMPILED_ON_INSTALLING)]
    assert all((site / "dm3d_plugin/configs/dm3d" / f"{name}.py").is_file() for name in shipped_configs())
    assert (site / "dm3d_plugin/inspection/page.js").is_file()
    assert (site / "dm3d_plugin/py.typed").is_file()
    assert len(list(site.glob("dm3d_plugin/pretrained/*.safetensors"))) == 3

    def dm3d(*words):
        command, environment = [sys.executable, site / "bin/dm3d", *words], os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    trimesh.creation.cone(1, 2).export(tmp_path / "cone.ply")
    assert json.loads(dm3d("predict", "--weights", "modelnet40", "cone.ply", "--json"))[0]["label"] == "cone"
    dm3d(*command_line("train", "demo", TINY_DEMO))
    assert read_metrics(tmp_path / "exp/demo")["epoch"] == 2
