"""Labels and folders as people have them. These build configs and read samples, and train nothing."""

import shutil
import unicodedata

import numpy as np
import pytest

from dm3d_plugin.config.overrides import load_config, settle
from dm3d_plugin.data.file_cache import cache_root
from dm3d_plugin.data.readers import open_reader
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.card import ModelCard
from tests.own_files.data import MAP, terrain, write_csv, write_las, write_lumps


def built(name, root, **folder):
    options = {f"folder.{key}": value for key, value in folder.items()}
    return load_config(f"custom_{name}", {"data_root": str(root), **options})


def samples(split):
    reader = open_reader(split)
    return [reader.read(index) for index in range(len(reader.names))]


def write_folders(root, *folders, count=2):
    for seed, folder in enumerate(folders):
        write_lumps(root / folder, count, seed)
    return root


def test_a_drawn_split_keeps_copies_together(tmp_path, monkeypatch):
    monkeypatch.setattr("dm3d_plugin.data.file_cache.BYTES_PER_WORKER", 1)  # Read in several processes
    for path in list(write_folders(tmp_path, "a", "b", count=10).glob("*/*")):
        np.save(path.with_name(f"copy of {path.stem}.npy"), np.loadtxt(path, "f4", delimiter=",", skiprows=1)[::-1, :3])
    data = built("classification", tmp_path).data
    train, val = ({name.replace("copy of ", "")[:3] for name in data[split].file_names} for split in ("train", "val"))
    assert (len(train), len(val), len(data.val.file_names)) == (16, 4, 8) and not train & val


def test_a_val_that_links_to_train_is_not_scored(tmp_path):
    write_lumps(tmp_path / "train")
    (tmp_path / "val").symlink_to(tmp_path / "train")
    config = built("segmentation", tmp_path)
    assert not config.evaluate and list(map(len, config.data.val.coverage.left_out.values())) == [5]
    (tmp_path / "val").unlink()
    shutil.copy(tmp_path / "train/3.csv", write_lumps(tmp_path / "val", 2, seed=1) / "again.csv")
    assert built("segmentation", tmp_path).data.val.file_names == ["val/0.csv", "val/1.csv"]


def write_tiles(root, seed, **spans):
    coord, codes = terrain(seed, 6000, (100, 20))
    for name, (low, high) in spans.items():
        rows = (coord[:, 0] - MAP[0] >= low) & (coord[:, 0] - MAP[0] < high)
        write_las(root / f"{name}.las", coord[rows], codes[rows])


def test_a_drawn_split_keeps_overlapping_tiles_together(tmp_path):
    for site in range(3):  # in one place, but with other points
        write_tiles(tmp_path / str(site), site, west=(0, 55), east=(45, 100))
    for seed in range(3):
        val = built("scene", tmp_path, split_seed=seed, val_fraction=0.34).data.val
        assert len(val.file_names) == 2 and len({name[0] for name in val.file_names}) == 1 and not val.trained_areas


@pytest.mark.parametrize("layout", [("train/west", "val/east"), ("west", "east")])
def test_the_area_shared_with_a_training_tile_is_not_scored(tmp_path, layout):
    write_tiles(tmp_path, 0, **dict(zip(layout, [(0, 55), (45, 100)], strict=True)))
    [tile] = samples(built("scene", tmp_path).data.val)
    from_middle, scored = abs(tile["coord"][:, 0] - MAP[0] - 50), tile["segment"] >= 0
    assert not scored[from_middle < 5].any() and scored[from_middle > 7].all()


def test_a_crop_of_a_training_tile_is_left_out(tmp_path):
    write_tiles(tmp_path, 0, **{"train/all": (0, 100), "val/crop": (20, 40)})
    config = built("scene", tmp_path)
    assert not config.evaluate and config.data.val.coverage.left_out == {
        "inside the area of the training files": ["val/crop.las"]
    }


@pytest.mark.parametrize("blank", ["no field", 0, 1])
@pytest.mark.parametrize("has_val", [False, True])
def test_an_unlabelled_test_folder_adds_no_class_and_stops_nothing(tmp_path, blank, has_val):
    for seed, name in enumerate(["train/0", "train/1", "val/0"][: 2 + has_val]):
        write_las(tmp_path / f"{name}.las", *terrain(seed, 300))
    coord, codes = terrain(9, 300)
    if blank == "no field":
        write_csv(tmp_path / "test/0.csv", "x,y,z", *coord.T)
    else:
        write_las(tmp_path / "test/0.las", coord, 0 * codes + blank)
    config = built("scene", tmp_path)
    assert config.data.labels == [2, 3, 4, 5] and config.evaluate and len(samples(config.data.val)) == 1
    assert (
        config.data.test.file_names == config.data.val.file_names and len(config.data.train.file_names) == 1 + has_val
    )
    assert len(config.data.val.coverage.left_out.unlabelled) == 1


def test_a_val_folder_with_none_of_the_classes_is_replaced_by_a_drawn_one(tmp_path):
    write_lumps(tmp_path / "train")
    write_lumps(tmp_path / "val", 1, seed=1, kinds=(0, 0, 0))
    data = built("segmentation", tmp_path, label="kind").data
    assert data.val.file_names == data.train.held_out != [] and data.val.coverage.left_out.unlabelled == ["val/0.csv"]


def test_a_label_that_training_lacks_is_ignored_and_named(tmp_path):
    write_lumps(tmp_path / "train", kinds=(3, 70, 70))
    write_lumps(tmp_path / "val", 1, seed=1, kinds=(3, 70, 9))
    data = built("segmentation", tmp_path, label="kind").data
    assert (data.labels, data.val.ignore, (samples(data.val)[0]["segment"] == -1).sum()) == ([3, 70], [9], 8)


@pytest.mark.parametrize(
    ("folders", "names", "scored"),
    [
        (["car", "train", "bus"], ["bus", "car", "train"], 3),
        (["car/saloon", "train/steam"], ["car", "train"], 2),
        (["train/car", "train/train", "val/car", "val/train"], ["car", "train"], 4),
        (["car/train", "train/train", "car/test", "train/test"], ["car", "train"], 4),
        (["valid", "invalid"], ["invalid", "valid"], 2),
        (["train/Wall", "val/wall", "train/caf\u00e9", "val/cafe\u0301"], ["Wall", "caf\u00e9"], 4),
        (["train/a", "train/b", "test"], ["a", "b"], 2),
    ],
)
def test_class_folders(tmp_path, folders, names, scored):
    data = built("classification", write_folders(tmp_path, *folders)).data
    classes = [int(sample["category"][0]) for sample in samples(data.val)]
    assert data.names == names and len(classes) == scored and set(classes) == set(range(len(names)))


def test_a_folder_that_may_be_a_class_or_a_split_is_refused(tmp_path):
    with pytest.raises(InputError, match="test could be a class or a split"):
        built("classification", write_folders(tmp_path, "a", "b", "test"))


@pytest.mark.parametrize(
    ("cells", "names", "classes"),
    [
        (
            ["Wall", "wall ", "NA", "nan", "caf\u00e9", unicodedata.normalize("NFD", "caf\u00e9")],
            ["caf\u00e9", "wall"],
            [1, 1, -1, -1, 0, 0],
        ),
        (["10", "NA", "2", "#DIV/0!", "10.0", "-1"], ["2", "10"], [1, -1, 0, -1, 1, -1]),
        (["door", "2", "NULL", "door", "2", ""], ["2", "door"], [1, 0, -1, 1, 0, -1]),
    ],
)
def test_spellings_of_labels(tmp_path, cells, names, classes):
    write_csv(tmp_path / "0.csv", "x,y,z,label", *np.random.default_rng(0).random((3, 6)), cells)
    data = built("segmentation", tmp_path).data
    assert (data.names, samples(data.train)[0]["segment"].tolist()) == (names, classes)


def test_codes_with_one_name_are_merged(tmp_path):
    coord, codes = terrain(0, 400)
    codes[:2] = 17, 7
    write_las(tmp_path / "0.las", coord, codes)
    names = {2: "ground", 3: "vegetation", 4: "vegetation", 5: "Vegetation", 6: "roof"}
    config = built("scene", tmp_path, names=names, ignore="others")
    card = ModelCard.from_config(config.to_dict())
    assert (card.class_names, card.class_labels, card.merged_labels) == (
        ["ground", "vegetation"],
        [2, 5],
        [[3, 5], [4, 5]],
    )
    assert samples(config.data.train)[0]["segment"].tolist() == [-1, *(codes[2:] > 2)] and card.unit == "metre"
    assert built("scene", tmp_path, names=names, codes={"vegetation": 4}).data.labels == [2, 4, 17]
    assert built("scene", tmp_path, names={7: "pole"}).data.labels == [2, 3, 4, 5, 7, 17]
    with pytest.raises(InputError, match="folder.codes gives 'vegetation' the number 9"):
        built("scene", tmp_path, names=names, codes={"vegetation": 9})


def test_withheld_points_are_not_read_and_return_numbers_are_features(tmp_path):
    (coord, codes), number = terrain(0, 400), np.arange(400) % 3 + 1
    withheld = np.arange(400) < 10
    fields = dict(return_number=number, number_of_returns=np.full(400, 3), withheld=withheld)
    write_las(tmp_path / "0.las", coord, np.where(withheld, 20, codes), **fields)
    config = built("scene", tmp_path, features="returns")
    assert config.data.labels == [2, 3, 4, 5]
    assert samples(config.data.train)[0]["returns"].tolist() == [[(each - 1) / 2, 1] for each in number[10:]]
    plain = built("scene", tmp_path).model.backbone.in_channels
    assert config.model.backbone.in_channels - 2 in (plain, plain - 1)  # Without features, a height may stand in.


def test_the_grid_follows_the_datas_scale(tmp_path):
    def grid_size(scale):
        coord, codes = terrain(0)
        write_csv(tmp_path / f"{scale}/0.csv", "x,y,z,label", *((coord - MAP) * scale).T, codes)
        return built("scene", tmp_path / str(scale)).model.backbone.grid_size

    assert grid_size(0.001) == pytest.approx(grid_size(1) / 1000) == grid_size(100) / 100_000


def test_sweeps_are_held_out_by_their_folder(tmp_path):
    for seed, sequence in enumerate(["00", "08", "11"]):
        coord, codes = terrain(seed, 400)
        for folder in "velodyne", "labels":
            (tmp_path / sequence / folder).mkdir(parents=True)
        np.c_[coord - MAP, codes / 10].astype("f4").tofile(tmp_path / sequence / "velodyne/0.bin")
        if sequence != "11":
            (codes - 2).astype("u4").tofile(tmp_path / sequence / "labels/0.label")
    data = built("scene", tmp_path, val="08").data
    assert (data.train.file_names, data.val.file_names) == (["00/velodyne/0.bin"], ["08/velodyne/0.bin"])
    assert (data.labels, data.train.features, data.train.feature_scales) == ([1, 2, 3], ["strength"], {"strength": 1})
    (codes * 0 + 3).astype("u4").tofile(tmp_path / "08/labels/0.label")
    assert set(samples(built("scene", tmp_path, val="08").data.val)[0]["segment"]) == {2}


def test_an_epochs_length_survives_pointcepts_launcher(tmp_path):
    write_las(tmp_path / "0.las", *terrain(0))
    config = load_config("custom_scene", {"data_root": str(tmp_path), "augment.0.count": 100}).to_dict()
    loop = config["data"]["train"]["loop"]
    config["data"]["train"]["loop"] = config["epoch"]
    assert settle(config).data.train.loop == loop > 1


def test_without_a_writable_home_the_cache_is_temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("DM3D_CACHE", "")
    (tmp_path / "home").touch()  # No folder can be made in a file.
    monkeypatch.setattr("dm3d_plugin.data.file_cache.user_cache_path", lambda name: tmp_path / "home" / name)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache_root() == cache_root() and cache_root().parent == tmp_path
