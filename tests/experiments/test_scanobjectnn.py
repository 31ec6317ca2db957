import h5py
import numpy as np
import pytest

from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.dataset import open_clouds
from dm3d_plugin.data.readers import scanobjectnn
from dm3d_plugin.errors import InputError
from tests.experiments.data import write_h5, write_scanobjectnn


def clouds(variant, root):
    return open_clouds(load_config(f"scanobjectnn_{variant}", {"data_root": str(root)}).data.test)


@pytest.mark.parametrize(
    ("variant", "file", "depth", "batch"),
    [
        ("objbg", "main_split/test_objectdataset.h5", 6, 32),
        ("objonly", "main_split_nobg/test_objectdataset.h5", 6, 32),
        ("hardest", "main_split/test_objectdataset_augmentedrot_scale75.h5", 8, 48),
    ],
)
def test_each_variant_reads_its_file_as_stored(variant, file, depth, batch, tmp_path, monkeypatch):
    monkeypatch.setattr(scanobjectnn, "CLOUDS_AT_ONCE", 3)
    path = write_scanobjectnn(tmp_path) / file
    for root in (tmp_path, path.parent):
        read = clouds(variant, root)
        with h5py.File(path) as stored:
            np.testing.assert_array_equal([read[index]["coord"] for index in range(len(read))], stored["data"])
            assert [read[index]["category"][0] for index in range(len(read))] == list(stored["label"])
    config = load_config(f"scanobjectnn_{variant}")
    assert (config.model.backbone.depth, config.batch_size, config.clip_grad) == (depth, batch, 10)
    assert config.augment == [dict(type="DM3DResample", count=2048), dict(type="DM3DRotate", axis="y")]


def test_one_subset_is_never_taken_for_another(tmp_path):
    with pytest.raises(InputError, match="for ScanObjectNN's main_split_nobg"):
        clouds("objonly", write_scanobjectnn(tmp_path) / "main_split")


def replace(key, value):
    def change(path):
        with h5py.File(path, "r+") as file:
            del file[key]
            if value is not None:
                file[key] = value

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "truncated"),
        (lambda path: path.write_text("<html>"), "not an h5 file"),
        (lambda path: path.unlink(), "has no"),
        (lambda path: write_h5(path, [0, 15]), "cloud 1 has the label 15"),
        (lambda path: write_h5(path, [-1, 0]), "cloud 0 has the label -1"),
        (replace("label", None), "named 'label'"),
        (replace("label", [0, 1]), "n labels"),
        (replace("data", np.full((4, 8, 3), np.nan)), "NaN"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(damage, cause, tmp_path):
    damage(write_scanobjectnn(tmp_path) / "main_split/test_objectdataset.h5")
    with pytest.raises(InputError, match=cause) as error:
        clouds("objbg", tmp_path)
    assert "main_split/test_objectdataset.h5" in str(error.value)
