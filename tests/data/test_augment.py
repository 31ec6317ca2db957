import pytest
import torch

from dm3d_plugin.data.augment import Augmentation
from dm3d_plugin.data.batch import to_device
from dm3d_plugin.errors import InputError

SIZES = [30, 4, 17]
MOVES = [
    dict(type="DM3DScale", low=0.5, high=2, per_axis=True),
    dict(type="DM3DRotate", axis="x"),
    dict(type="DM3DRotate", axis="yz", step=90),
    dict(type="DM3DRandomOrientation"),
    dict(type="DM3DShift", limit=1),
]


def make_batch(device):
    coord = torch.randn(sum(SIZES), 3, generator=torch.Generator().manual_seed(0))
    return to_device(
        {"coord": coord, "segment": torch.arange(len(coord)), "offset": torch.tensor(SIZES).cumsum(0)}, device
    )


@pytest.mark.parametrize("replace", [False, True])
def test_resampling_draws_every_point_of_its_own_cloud_and_no_other(device, replace):
    torch.manual_seed(0)
    batch, resample = make_batch(device), Augmentation([dict(type="DM3DResample", count=12, replace=replace)])
    draws = [resample(batch) for _ in range(50)]
    assert (draws[0]["offset"].tolist(), draws[0]["points_per_cloud"]) == ([12, 24, 36], 12)
    assert torch.equal(draws[0]["coord"], batch["coord"][draws[0]["segment"]])
    rows = torch.cat([draw["segment"].view(3, 12) for draw in draws], dim=1)
    for drawn, own in zip(rows, batch["segment"].split(SIZES), strict=True):
        assert torch.equal(drawn.unique(), own)
    if not replace:
        assert [len(row.unique()) for row in draws[0]["segment"].view(3, 12)] == [12, 4, 12]


def test_each_cloud_gets_its_own_scale_shift_and_turn(device):
    batch = make_batch(device)
    coord = batch["coord"]
    scale, shift, turned = (
        Augmentation([step])(batch)["coord"]
        for step in (
            dict(type="DM3DScale", low=0.8, high=1.25),
            dict(type="DM3DShift", limit=0.1),
            dict(type="DM3DRotate"),
        )
    )
    for change, low, high in ((scale / coord, 0.8, 1.25), (shift - coord, -0.1, 0.1)):
        assert low - 1e-5 <= change.min() and change.max() <= high + 1e-5
        assert all(torch.allclose(cloud, cloud[0], atol=1e-5) for cloud in change.split(SIZES))
        assert change[0, 0] != change[-1, 0]
    assert torch.equal(turned[:, 1], coord[:, 1]) and not torch.allclose(turned, coord)
    torch.testing.assert_close(turned.norm(dim=1), coord.norm(dim=1))


def matrices_of(step, count=600):
    """The matrix that the step applies to each of `count` clouds."""
    torch.manual_seed(0)
    batch = to_device({"coord": torch.eye(3).repeat(count, 1), "offset": torch.arange(1, count + 1) * 3}, "cpu")
    return Augmentation([step])(batch)["coord"].view(count, 3, 3).mT


def test_of_two_axes_each_cloud_is_turned_about_one():
    is_kept = matrices_of(dict(type="DM3DRotate", axis="yz")).diagonal(dim1=1, dim2=2) == 1
    assert (is_kept[:, 1] | is_kept[:, 2]).all() and not is_kept[:, 0].any()
    assert is_kept[:, 1].float().mean() == pytest.approx(0.5, abs=0.07)


def test_random_orientations_are_rotations_without_a_preferred_direction():
    matrices = matrices_of(dict(type="DM3DRandomOrientation"))
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(3).expand_as(matrices), atol=1e-4, rtol=0)
    assert (matrices.det() > 0).all() and matrices.mean(0).abs().max() < 0.1


def test_a_rotation_with_a_probability_turns_that_fraction_of_the_clouds():
    matrices = matrices_of(dict(type="DM3DRotate", probability=0.3))
    assert (matrices == torch.eye(3)).all(2).all(1).float().mean() == pytest.approx(0.7, abs=0.06)
    with pytest.raises(InputError, match="between 0 and 1"):
        Augmentation([dict(type="DM3DRotate", probability=30)])


def test_normals_in_feat_stay_normal_to_the_surface(device):
    batch = make_batch(device)
    batch["coord"][:, 2] = -batch["coord"][:, :2].sum(1)  # the plane x + y + z = 0
    colour = torch.rand_like(batch["coord"])
    batch["feat"] = torch.cat([batch["coord"], colour, torch.full_like(colour, 3**-0.5)], dim=1)
    moved = Augmentation(MOVES, feat_keys=("coord", "color", "normal"))(batch)
    coord, new_colour, normal = moved["feat"].split(3, dim=1)
    assert torch.equal(coord, moved["coord"]) and torch.equal(new_colour, colour)
    assert ((coord[:30] - coord[0]) * normal[:30]).sum(1).abs().max() < 1e-4
    torch.testing.assert_close(normal.norm(dim=1), torch.ones_like(normal[:, 0]))


def test_nothing_is_read_back_from_the_device():
    """Meta tensors have no values, so any operation that needs one on the host fails."""
    steps = [*MOVES, dict(type="DM3DResample", count=20), dict(type="DM3DResample", count=9, replace=True), *MOVES]
    assert Augmentation(steps)(make_batch(torch.device("meta")))["coord"].shape == (27, 3)
