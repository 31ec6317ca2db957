"""Runs each page's commands and Python, in order, with every config made tiny and given tiny data."""

import re
import runpy
import shlex
import shutil
import sys
from glob import glob
from importlib.metadata import metadata
from pathlib import Path
from unittest import mock

import laspy
import numpy as np
import pytest
import torch

from dm3d_plugin.benchmark import cases
from dm3d_plugin.cli import arguments, build_parser, main
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.export.exporting import OLDEST_TORCH
from tests.experiments.shrinking import tiny_options
from tests.support import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# These need Pointcept, several GPUs or a peer's compiled packages, so only their arguments are checked.
ONLY_PARSED = ("--num-gpus", "ptv3", "mamba-ssm", "--config scannet ", "benchmark scannet ", "doctor --config")
# tests/host runs Pointcept's own tools, and the Python on its page.
NOT_OURS = ("cd ", "export ", "git ", "tensorboard ", "sh scripts/", "--config-file", "sh tools/check_install.sh")
QUICKER = {
    "study": ["--seeds", "0"],
    "fewshot": ["--folds", "1"],
    "benchmark": ["--points", "64", "--batch-size", "2", "--seconds", "0", "--only", "size"],
}


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8").replace("\\\n", ""), re.S)


def use_tiny_configs(patch, data):
    def load_tiny(name, options, testing):
        return load_config(name, options | tiny_options(name, data), testing)

    patch.setattr(arguments, "load_config", load_tiny)


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the pages take for granted: two trained models, and some clouds."""
    folder, xyz = tmp_path_factory.mktemp("reader"), np.random.default_rng(0).normal(size=(200, 3))
    with pytest.MonkeyPatch.context() as patch:
        use_tiny_configs(patch, tmp_path_factory.mktemp("data"))
        for name in "modelnet40", "shapenetpart":
            assert main(["train", "--config", name, "--out", str(folder / "exp" / name)]) == 0
    (folder / "scans").mkdir()
    for name in "chair.xyz", "scans/first.xyz":
        np.savetxt(folder / name, xyz)
    header = f"ply\nformat ascii 1.0\nelement vertex {len(xyz)}\n" + "".join(f"property float {a}\n" for a in "xyz")
    np.savetxt(folder / "chair.ply", xyz, header=header + "end_header", comments="")
    room = laspy.create()
    room.xyz = xyz
    room.write(folder / "tile.laz")
    return folder


def run_command(line, readers_files):
    words = [word for word in shlex.split(line, comments=True) if not re.fullmatch(r"[A-Z_]+=\w*", word)]
    if not words or any(mark in line for mark in NOT_OURS if mark[0] == "-" or line.startswith(mark)):
        return
    if words[0] == "make":
        assert all(f"\n{target}:" in (ROOT / "Makefile").read_text() for target in words[1:])
    elif words[0] == "pip":
        assert set(re.findall(r"\[(.*?)\]", line)) <= set(metadata("dm3d-plugin").get_all("Provides-Extra"))
    elif words[1] == "tools/check_gpu.py":  # tests/rehearsal runs it
        Path("DIR").mkdir(exist_ok=True)
        with mock.patch.object(sys, "argv", words[1:]), mock.patch.object(sys, "path", [*sys.path]):
            assert runpy.run_path(str(ROOT / words[1]))["parse_arguments"]().stages
    elif words[1] == "tools/object_robustness.py":  # test_shipped_weights.py runs it
        assert all(f'"{word}"' in (ROOT / words[1]).read_text() for word in words if word.startswith("--"))
    elif words[1] == "tools/gdr_stability.py":
        with mock.patch.object(sys, "argv", [words[1], *glob(words[2])]), mock.patch.object(sys, "path", [*sys.path]):
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
    else:
        if words[0] == "python":
            assert (ROOT / words[1]).is_file()
            words = ["dm3d", Path(words[1]).stem, *words[2:]]
        words = [str(ROOT / word) if word.startswith("configs/dm3d") else word for word in words]
        assert words[0] == "dm3d" and build_parser().parse_args(words[1:]), line
        provide_weights(words, readers_files)
        if not any(mark in line for mark in ONLY_PARSED):
            quicker = ["--seconds", "0"] if "--ops" in words else QUICKER.get(words[1], [])
            assert main(words[1:] + quicker) == 0, line


def provide_weights(words, readers_files):
    """Those that no earlier command of the page has trained."""
    for word in words:
        if word.endswith(".safetensors") and not Path(word).exists() and (readers_files / word).exists():
            shutil.copytree((readers_files / word).parent, Path(word).parent)


@pytest.mark.parametrize("name", PAGES)
def test_the_pages_commands_and_python_run(name, readers_files, tmp_path, monkeypatch):
    if name == "export.md" and torch.__version__ < OLDEST_TORCH:
        pytest.skip("export needs a later torch")
    shutil.copytree(readers_files, tmp_path, ignore=shutil.ignore_patterns("exp"), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "dm3d_plugin.host", None)  # Importing it would change this process.
    monkeypatch.setattr(cases, "SCANS", {device: [(3, 3)] for device in cases.SCANS})
    monkeypatch.setattr(cases, "SAMPLINGS", [(16, 4)])
    use_tiny_configs(monkeypatch, tmp_path / "data")
    for language, text in blocks(PAGES[name]):
        if language == "sh":
            for line in text.splitlines():
                run_command(line, readers_files)
        elif name == "extending.md":  # modules, which the page's commands import
            Path(text.split()[1]).write_text(text)
        elif name != "pointcept.md":
            provide_weights(re.findall(r'"(.*?)"', text), readers_files)
            exec(text, {})


@pytest.mark.parametrize("name", PAGES)
def test_the_pages_links_lead_somewhere(name):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
