import numpy as np
import pytest
import torch

from dm3d_plugin.data.strays import find_strays
from dm3d_plugin.data.transforms import Collect, FarthestPoints, UnitSphere, prepare_batch
from dm3d_plugin.errors import InputError

CPU = torch.device("cpu")


def cloud(size, seed=0):
    return {"coord": np.random.default_rng(seed).normal(size=(size, 3)), "segment": np.arange(size)}


def test_unit_sphere_ignores_units_and_map_coordinates():
    near = cloud(50)
    far = {"coord": near["coord"] * 3 + [5e6, 4e5, 100]}
    np.testing.assert_allclose(UnitSphere()(far)["coord"], UnitSphere()(near)["coord"], atol=1e-6)
    assert not UnitSphere()({"coord": np.ones((4, 3))})["coord"].any()


def test_farthest_points_keep_their_labels_and_do_not_depend_on_the_other_clouds(device):
    clouds = [cloud(size, size) for size in (40, 5, 90)]
    sampled = FarthestPoints(8).apply_all(clouds, device)
    assert [len(each["coord"]) for each in sampled] == [8, 5, 8]
    for before, after in zip(clouds, sampled, strict=True):
        np.testing.assert_array_equal(after["coord"], before["coord"][after["segment"]])
        np.testing.assert_equal(after, FarthestPoints(8)(before))
    assert sampled[0]["segment"][1] == np.linalg.norm(clouds[0]["coord"] - clouds[0]["coord"][0], axis=1).argmax()


def test_stored_preprocessing_turns_raw_clouds_into_a_batch():
    steps = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=8), dict(type="DM3DCollect")]
    batch = prepare_batch([cloud(20), cloud(5)], steps, CPU)
    assert batch["offset"].tolist() == [8, 13]
    assert (batch["coord"].dtype, batch["segment"].dtype) == (torch.float32, torch.int64)


def test_a_missing_feature_is_named():
    with pytest.raises(InputError, match="each point's normal"):
        Collect(feat_keys=("coord", "normal"))(cloud(3))


@pytest.mark.parametrize("size", [100, 5000])
def test_strays_are_the_isolated_far_points(size):
    rng = np.random.default_rng(size)
    ball = rng.uniform(-1, 1, (size, 3))
    cord = np.linspace((0, 1, 0), (0, 9, 0), 150) if size > 3000 else np.empty((0, 3))
    far = np.array([(4, 0, 0), (0, -1e7, 0), (30, 30, 30), (30, 30, 30)])
    coord = torch.from_numpy(np.concatenate([far, ball, cord]) + 5e6)
    assert find_strays(coord).nonzero().flatten().tolist() == [0, 1, 2, 3]
    assert not any(find_strays(each).any() for each in (coord[4:], coord[:1], coord[[2, 3]]))
