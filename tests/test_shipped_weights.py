"""The weights in the package, on generated shapes that are from none of their data sets."""

import runpy
import sys
from dataclasses import replace
from unittest import mock

import laspy
import numpy as np
import pytest

from dm3d_plugin import load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.files import read_cloud
from dm3d_plugin.data.poses import TURNS
from dm3d_plugin.models.recording import blocks_of
from dm3d_plugin.pretrained import shipped_weights
from tests.own_files.data import terrain, write_las
from tests.support import ROOT, write_modelnet, write_shapenetpart


def tool(name):
    with mock.patch.object(sys, "path", [*sys.path]):
        return runpy.run_path(str(ROOT / "tools" / name))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "shipped"
    assert tool("demo.py")["run"](out) == 0
    return out


def test_they_are_small_and_say_where_they_come_from():
    paths = shipped_weights()
    assert list(paths) == ["aerial", "modelnet40", "shapenetpart"]
    assert sum(path.stat().st_size for path in paths.values()) < 12e6
    for model in map(load, paths):
        assert blocks_of(model)
        assert all(model.card.provenance[key] for key in ("command", "commit", "data", "scores", "terms"))


@pytest.mark.parametrize("turn", ["x,y,z", "x,z,-y", "z,x,y", "-y,x,z"])
def test_a_mesh_of_a_chair_is_a_chair_in_any_pose(demo, turn):
    chair = read_cloud(demo / "chair.ply")
    result = predict(load("modelnet40"), replace(chair, coord=chair.coord @ TURNS[turn].T))
    axis = turn.replace("-", "").split(",").index("z")
    assert (result.label, result.up, result.unfamiliar) == ("chair", "xyz"[axis], False)


def test_the_chairs_back_seat_and_legs_are_found(demo):
    chair = read_cloud(demo / "chair_labelled.ply")
    height, labels = chair.coord[:, 2], chair.labels("label")
    back, seat, legs = 12, 13, 14  # ShapeNetPart's numbers
    is_seat = (height > 0.41) & (height < 0.47) & (chair.coord[:, 0] > 0.1)
    for rows, part in (height > 0.55, back), (is_seat, seat), (height < 0.35, legs):
        assert (labels[rows] == part).mean() > 0.9


def test_noise_is_unfamiliar():
    ball = np.random.default_rng(0).normal(size=(2000, 3))
    assert predict(load("shapenetpart"), ball).unfamiliar


def test_the_landscape_gets_the_codes_of_las(demo):
    scan = laspy.read(demo / "landscape_labelled.laz")
    x, y, z = scan.xyz.T
    is_high = z - (1.5 * np.sin(x / 15) + np.cos(y / 11) + 0.04 * x) > 1
    for rows, code in (~is_high, 2), (is_high & (y > 50), 5), (is_high & (y < 47), 6):
        assert (scan.label[rows] == code).mean() > 0.9


def test_custom_scene_starts_from_the_aerial_weights_where_they_fit(demo, tmp_path):
    def start(folder, **options):
        return load_config("custom_scene", {"data_root": str(tmp_path / folder), **options}).weight

    scan = laspy.read(demo / "landscape_labelled.laz")
    write_las(tmp_path / "airborne/tile.las", scan.xyz, scan.label)
    write_las(tmp_path / "close/tile.las", *terrain(0, size=(3, 8)))
    assert start("airborne") == str(shipped_weights()["aerial"])
    assert start("close") is None
    for options in {"folder.start_from": None}, {"model.backbone.drop_path": 0.1}, {"folder.features": "returns"}:
        assert start("airborne", **options) is None


def test_the_robustness_tool_scores_each_condition(tmp_path, monkeypatch, capsys):
    shapes, parts = write_modelnet(tmp_path / "shapes"), write_shapenetpart(tmp_path / "parts")
    monkeypatch.setattr(sys, "argv", ["", "modelnet40", "--modelnet40", str(shapes), "--shapenetpart", str(parts)])
    tool("object_robustness.py")["main"]()
    counts = [line.split(" shapes,")[0].split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert counts == ["9"] * 6 + ["3", "0"]
