from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch

from dm3d_plugin import build_model, load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.dataset import open_clouds
from dm3d_plugin.data.files import Cloud, read_cloud
from dm3d_plugin.data.samples import rotate_up
from dm3d_plugin.data.tiles import cut_into_tiles
from dm3d_plugin.errors import InputError
from tests.scenes.data import TINY_SCENE_BACKBONE
from tests.support import dm3d, read_metrics

GROUND, ROOF = 2, 6
MAP = np.array([2**19, 2**22, 2**8])


def site(seed, count=1500, side=3):
    """Ground, and a stripe of roof a metre above it. Coordinates are multiples of 1/1024."""
    coord = np.round(np.random.default_rng(seed).uniform(0, (side, side, 0.02), (count, 3)) * 1024) / 1024
    roof = coord[:, 0] % 3 > 2
    coord[roof, 2] += 1
    return coord, np.where(roof, ROOF, GROUND)


def write_site(path, coord, labels):
    las = laspy.create(point_format=0)
    las.header.offsets, las.header.scales = MAP, (1 / 1024,) * 3
    (las.x, las.y, las.z), las.classification = (coord + MAP).T, labels
    las.write(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data, run = tmp_path_factory.mktemp("scans"), tmp_path_factory.mktemp("run")
    for seed in range(3):
        write_site(data / f"{seed}.las", *site(seed))
    options = {**TINY_SCENE_BACKBONE, "epoch": 25, "optimizer.lr": 0.02}
    options["augment.7.probability"] = 0  # DM3DStoreys: on another level, this ground would be the same as the roof
    assert dm3d("train", "custom_scene", options, data=data, out=run) == 0
    assert dm3d("test", "custom_scene", data=data, weights=run / "model.safetensors", out=data / "scores") == 0
    assert read_metrics(data / "scores")["miou"] == read_metrics(run)["miou"] > 0.9
    return run


@pytest.fixture
def model(run, device):
    return load(run / "model.safetensors", device)


def test_a_scan_gets_its_own_classes_back_at_map_coordinates(run, tmp_path, run_predict):
    coord, labels = site(9)
    write_site(tmp_path / "new.laz", coord, 0 * labels)
    status, [result], _ = run_predict(run / "model.safetensors", tmp_path / "new.laz", "--out", tmp_path)
    written = laspy.read(result["output"])
    assert status == 0 and (written.xyz == coord + MAP).all() and (written.label == labels).mean() > 0.95


def test_a_delivered_scan_keeps_its_noise_and_is_known_again(run, model, tmp_path, run_predict):
    coord, labels = site(9)
    odd = np.concatenate([coord[:40] - (0, 0, 1), [[1, 1, 900]]])
    las = laspy.create(point_format=6)
    las.header.offsets, las.header.scales = (0, 0, 0), (1 / 1024,) * 3
    las.x, las.y, las.z = np.pad(np.concatenate([coord, odd]) + MAP / 4, ((0, 9), (0, 0))).T
    las.classification = codes = np.repeat([1, 7, 18, 3, 1], [1500, 10, 10, 20, 10])
    las.withheld = codes == 3
    las.write(tmp_path / "site.laz")
    words = run / "model.safetensors", tmp_path, "--out", tmp_path, "--field", "classification"
    status, [result], _ = run_predict(*words)
    assert (status, result["flagged"], result["strays"], result["skipped"]) == (0, 40, 1, 9)
    written, clean = laspy.read(result["output"]), predict(model, coord)
    assert np.array_equal(written.classification, np.concatenate([clean.labels, codes[1500:]]))
    np.testing.assert_allclose(written.confidence, np.pad(clean.confidence, (0, 50)), atol=1e-3)
    assert [each["file"] for each in run_predict(*words, "--no-pictures")[1]] == [str(tmp_path / "site.laz")]


def test_feet_are_converted_once(model, tmp_path):
    coord = site(9)[0]
    las = laspy.create(point_format=6)
    las.header.scales = (1 / 256,) * 3
    las.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('LOCAL_CS["site",UNIT["short foot",0.25]]'))
    las.x, las.y, las.z = coord.T * 4
    las.write(path := tmp_path / "feet.las")
    model.card.unit, expected = "metre", predict(model, coord).confidence
    assert predict(model, path).converted_from == "short foot"
    for scale in (None, 0.25):
        assert np.array_equal(predict(model, path, scale=scale).confidence, expected)
    model.card.unit = None
    assert np.array_equal(predict(model, path).confidence, predict(model, coord * 4).confidence)
    assert "short foot" in predict(model, path).notes[-1]


def test_a_pointcept_folder_gives_one_result_under_its_name(run, tmp_path, run_predict):
    (tmp_path / "room.1").mkdir()
    for name, array in zip(["coord", "segment"], site(9), strict=True):
        np.save(tmp_path / "room.1" / name, array)
    _, [result], _ = run_predict(run / "model.safetensors", tmp_path / "room.1", "--out", tmp_path, "--no-pictures")
    written = read_cloud(tmp_path / "room.1_labelled.ply")
    assert (
        np.array_equal(written.labels(), site(9)[1]) and (written.labels(result["field"]) == site(9)[1]).mean() > 0.95
    )


def test_the_model_sees_the_same_scene_whatever_its_place_unit_and_up_axis(model):
    coord, seen = site(9)[0], []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["coord"].cpu()))
    results = [predict(model, coord), predict(model, coord + MAP)]
    results.append(predict(model, rotate_up(coord, "z", "y") * 1024, up="y", scale=1 / 1024))
    assert all(torch.equal(each, seen[0]) for each in seen) and seen[0][:, 0].max() == pytest.approx(1.5, abs=0.05)
    assert not any(result.notes for result in results)
    assert "--scale" in predict(model, coord * 1000).notes[0] and "--scale" in predict(model, coord / 1000).notes[0]
    with pytest.raises(InputError, match="--scale"):
        predict(model, coord * 1e9)


def test_tiles_bound_the_models_input_and_leave_no_point_out(model):
    (coord, labels), sizes = site(9, 13_500, side=9), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]["coord"])))
    with_strays = np.concatenate([coord + MAP, [[0, 0, 0], [np.nan] * 3]])
    found = (result := predict(model, with_strays, tile_points=2500)).labels
    assert np.array_equal(np.array(list(result.names))[result.probabilities[:-2].argmax(1)], found[:-2])
    assert np.array_equal(result.probabilities.max(1), result.confidence) and not result.confidence[-2:].any()
    np.testing.assert_allclose(result.probabilities[:-2].sum(1), 1, atol=1e-5)
    assert len(sizes) > 4 and max(sizes) < 2750
    assert (found[:-2] == labels).mean() > 0.95 and found[-2] in (GROUND, ROOF) and found[-1] == -1


def test_three_million_points_reach_the_model_in_tiles_of_the_default_size(model):
    sizes, coord = [], np.random.default_rng(0).random((3_000_000, 3)) * [model.backbone.grid_size * 300] * [1, 1, 0]
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]["coord"])))
    assert len(predict(model, coord).labels) == len(coord)
    assert len(sizes) > 1 and max(sizes) < 220_000


@pytest.mark.parametrize("axes", [(9, 9, 1), (0, 0, 900), (0, 9, 9)])
def test_every_point_lies_well_inside_some_tile(axes):
    coord = np.random.default_rng(0).random((20_000, 3)) * axes
    trust = np.zeros(len(coord))
    for tile in cut_into_tiles(coord, 0.05, 3000):
        assert tile.cells <= 3000
        trust[tile.rows] += tile.trust(coord[tile.rows])
    np.testing.assert_allclose(trust, 1, atol=1e-5)
    apart = np.concatenate([tile.rows for tile in cut_into_tiles(coord, 0.05, 3000, overlap=False)])
    assert np.array_equal(np.sort(apart), np.arange(len(coord)))


def test_a_meshs_surface_is_seen_and_its_vertices_labelled(model):
    corners = np.array([[0, 0, 0], [2, 0, 0], [2, 3, 0], [0, 3, 0], [2, 0, 1], [3, 0, 1], [3, 3, 1], [2, 3, 1.0]])
    mesh = Cloud(corners, faces=np.array([[0, 1, 2], [0, 2, 3], [4, 5, 6], [4, 6, 7]]))
    assert predict(model, mesh).labels.tolist() == [GROUND] * 4 + [ROOF] * 4


def test_a_large_scan_is_trained_on_in_tiles(tmp_path, monkeypatch):
    monkeypatch.setattr("dm3d_plugin.data.readers.own_files.TILE_POINTS", 1000)
    write_site(tmp_path / "only.las", *site(0, 4000))
    config = load_config("custom_scene", {"data_root": str(tmp_path), "augment.0.count": 200})
    tiles = open_clouds({**config.data.train, "transform": []})
    assert len(tiles) > 1 and sum(len(tiles[index]["coord"]) for index in range(len(tiles))) == 4000
    assert config.data.train.loop > 1 and not config.evaluate


def test_pointcepts_checkpoints_predict_with_their_config(model, tmp_path):
    backbone = {**model.card.model["backbone"], "in_channels": 4}
    steps = [
        dict(type="Copy", keys_dict={"segment": "origin_segment"}),
        dict(type="GridSample", grid_size=0.05, mode="train", return_grid_coord=True, return_inverse=True),
        dict(type="ToTensor"),
        dict(type="Collect", keys=("coord", "grid_coord", "segment", "inverse"), feat_keys=("coord", "strength")),
    ]
    config = dict(
        model=dict(type="DM3DSegmentor", num_classes=5, backbone=backbone), data=dict(val=dict(transform=steps))
    )
    torch.save({"state_dict": build_model(config["model"]).state_dict()}, tmp_path / "model.pth")
    config["model"]["type"] = "DefaultSegmentorV2"
    theirs, coord = load(tmp_path / "model.pth", config=config), site(9)[0]
    with pytest.raises(InputError, match="intensity"):
        predict(theirs, coord)
    sweep = Cloud(coord, fields={"Intensity": np.arange(len(coord)) % 256})
    assert predict(theirs, sweep).labels.shape == (len(coord),)
    assert "sensor" in predict(theirs, replace(sweep, coord=coord + MAP)).notes[0]
    theirs.card.preprocessing.insert(0, dict(type="PointClip"))
    with pytest.raises(InputError, match="PointClip"):
        predict(theirs, sweep)
