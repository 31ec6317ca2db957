import numpy as np
import pytest

from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.dataset import CloudDataset, open_clouds
from dm3d_plugin.data.readers.modelnet import ModelNet
from dm3d_plugin.data.readers.shapenetpart import CATEGORY_PARTS
from dm3d_plugin.data.readers.synthetic import CATEGORY_PARTS as SYNTHETIC_PARTS
from dm3d_plugin.errors import InputError

CLASSES = ["xbox", "airplane", "flower_pot"]


def parts_config(root):
    return dict(type="DM3DShapeNetPartDataset", data_root=root, split=["train", "val"])


@pytest.mark.parametrize("name, parts", [("shapenetpart", CATEGORY_PARTS), ("demo", SYNTHETIC_PARTS)])
def test_configs_number_the_categories_and_parts_as_the_readers_do(name, parts):
    config = load_config(name)
    assert config.data.category_names == list(parts)
    assert config.data.category_parts == config.model.category_parts == [list(each) for each in parts.values()]


def test_modelnet_labels_follow_the_class_names_under_pointcepts_name_too(modelnet):
    config = dict(type="ModelNetDataset", data_root=modelnet, transform=[dict(type="DM3DCollect")])
    for names, labels in ((CLASSES, [1, 2, 0]), (sorted(CLASSES), [0, 1, 2])):
        dataset = CloudDataset({**config, "class_names": names})
        assert [int(dataset[index]["category"]) for index in (0, 3, 6)] == labels


def test_modelnet_refuses_a_class_outside_the_list(modelnet):
    with pytest.raises(InputError, match=r"modelnet40_train.txt lists 'flower_pot_0001'.*not among"):
        open_clouds(dict(type="DM3DModelNetDataset", data_root=modelnet, class_names=CLASSES[:2]))


def test_files_saved_on_windows_read_the_same(modelnet):
    config = dict(type="DM3DModelNetDataset", data_root=modelnet, class_names=CLASSES)
    expected = open_clouds(config)[0]
    for path in modelnet.rglob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    np.testing.assert_equal(open_clouds(config)[0], expected)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "holds no points"),
        ("0 0 0 0 0 0 1\n0 nan 0 0 0 0 1\n", "coord of point 2 is NaN"),
        ("0 0 0 0 0 0 1\n0 0 0", "cannot be read"),
        ("0 0 0 1\n", "has 4 columns"),
        ("#N/A 0 0 0 0 0 1\n0 0 0 0 0 0 1\n", "cannot be read"),
        ("0 0 0 0 0 0 36\n", "label 36, but the parts of Airplane are 0 to 3"),
        ("0 0 0 0 0 0 1.5\n", "label 1.5"),
        (None, "is missing"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(shapenetpart, text, cause):
    path = shapenetpart / "02691156/train1.txt"
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(InputError, match=f"train1.txt.*{cause}"):
        open_clouds(parts_config(shapenetpart))


@pytest.mark.parametrize("text, cause", [("[]", "lists no clouds"), ("[1", "JSON list"), ('["a/b"]', "16 categories")])
def test_a_bad_split_list_is_refused(shapenetpart, text, cause):
    (shapenetpart / "train_test_split/shuffled_val_file_list.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        open_clouds({**parts_config(shapenetpart), "split": "val"})


def test_synthetic_splits_share_no_shape():
    train, test = (
        open_clouds(dict(type="DM3DSyntheticPartsDataset", split=name, count=4)) for name in ("train", "test")
    )
    for index, parts in enumerate(SYNTHETIC_PARTS.values()):
        assert set(train[index]["segment"]) == set(parts)
        assert not np.array_equal(train[index]["coord"][:10], test[index]["coord"][:10])


def test_modelnets_validation_tenth_is_fixed_balanced_and_left_out_of_the_rest(tmp_path):
    shapes = [f"{name}_{number:04}" for name, count in (("cup", 30), ("tv_stand", 50)) for number in range(count)]
    drawn = []
    for listed in shapes, shapes[::-1]:
        (tmp_path / "modelnet40_train.txt").write_text("\n".join(listed))
        tenth, rest = (ModelNet(tmp_path, ["cup", "tv_stand"], split).names for split in ("train_tenth", "train_rest"))
        assert sorted(tenth + rest) == shapes
        drawn.append(sorted(tenth))
    assert drawn[0] == drawn[1] and [name[:-5] for name in drawn[0]] == ["cup"] * 3 + ["tv_stand"] * 5
