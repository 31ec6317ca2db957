"""The scene recipe's augmentations, and the settings that follow from the scans."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.data.augment import Augmentation
from dm3d_plugin.data.batch import collate, to_device
from dm3d_plugin.data.scene_recipe import loop_for, suitable_grid_size
from dm3d_plugin.errors import InputError


def floors(device, count=4, width=5.0, points=2000):
    """Flat squares. A hundredth of their points, in one corner, are of class 1, and half have no label."""
    torch.manual_seed(0)
    coord = F.pad(width * torch.rand(points, 2), (0, 1))
    segment = torch.where(coord[:, 0] > width / 2, -1, (coord[:, :2] < width / 10).all(1).long())
    normal, color = torch.eye(3)[2].repeat(points, 1), torch.rand(points, 3)
    return to_device(collate([dict(coord=coord, segment=segment, normal=normal, color=color)] * count), device)


def augment(batch, kind, **options):
    after = Augmentation([dict(type=kind, **options)])(batch)
    assert after["offset"].tolist() == np.cumsum(after["sizes"]).tolist()
    assert len(after["segment"]) == len(after["coord"]) == sum(after["sizes"])
    return after


def test_crops_are_centred_on_labels_and_favour_rare_ones(device):
    def centres(balance):
        after = augment(floors(device, 100), "DM3DSceneCrop", count=20, balance=balance, thinning=0)
        assert after["sizes"] == (20,) * 100 and after["coord"].norm(dim=1).max() < 1
        return after["segment"][(after["coord"] == 0).all(1)]

    plain, balanced = centres(0), centres(1)
    assert len(plain) == 100 and plain.min() == balanced.min() == 0
    assert plain.sum() < 10 and 30 < balanced.sum() < 70


def test_a_small_or_unlabelled_scene_is_only_thinned(device):
    batch = floors(device, points=100)
    batch["segment"].fill_(-1)
    sizes = augment(batch, "DM3DSceneCrop", count=500, thinning=0.5)["sizes"]
    assert 50 <= min(sizes) < max(sizes) <= 100


def test_terrain_moves_points_upwards_and_turns_their_normals(device):
    before = floors(device)
    after = augment(before, "DM3DTerrain")
    assert torch.equal(after["coord"][:, :2], before["coord"][:, :2]) and after["coord"][:, 2].std() > 0.1
    coord, normal = after["coord"][:2000], after["normal"][:2000]
    along = F.normalize(coord[torch.cdist(coord, coord).topk(2, largest=False).indices[:, 1]] - coord)
    assert (along * normal).sum(1).abs().max() < 0.03 < (along[:, 2]).abs().max()
    larger = augment(floors(device, width=500.0), "DM3DTerrain")
    torch.testing.assert_close(larger["coord"] / 100, after["coord"], atol=1e-4, rtol=0)
    assert torch.equal(augment(before, "DM3DTerrain", probability=0)["coord"], before["coord"])


def test_rooms_are_joined_on_other_levels_but_sites_are_not(device):
    def shifts(width):
        before = floors(device, 41, width, points=50)
        after = augment(before, "DM3DStoreys", probability=1)
        assert after["sizes"] == (100,) * 20 + (50,)
        return (after["coord"] - before["coord"])[50::100]

    x, _, z = shifts(5.0).unbind(1)
    above = x.abs() < 1e-4
    assert 3 < above.sum() < 17 and z[above].min() >= 2.4 and x[~above].min() > 3 and z[~above].min() < -1
    x, _, z = shifts(50.0).unbind(1)
    assert x.min() > 80 and not z.any()


def test_colour_is_dropped_for_whole_scenes(device):
    grey = augment(floors(device, 30, points=10), "DM3DColorDrop", probability=0.5)["color"].view(30, -1) == 0.5
    assert torch.equal(grey.any(1), grey.all(1)) and 5 < grey.all(1).sum() < 25


def test_a_bad_fraction_is_named():
    with pytest.raises(InputError, match="thinning must be from 0 to 1"):
        Augmentation([dict(type="DM3DSceneCrop", count=5, thinning=2)])


@pytest.mark.parametrize("width", [0.1, 10, 1000])
def test_the_grid_follows_the_spacing_at_any_scale_and_ignores_strays(width):
    coord = np.random.default_rng(0).uniform(0, width, (10_000, 3)) * [1, 1, 0] + 5e5
    coord[:3] = 0
    assert suitable_grid_size(coord) == pytest.approx(width / 100 * 3**0.5, rel=0.1)


def test_a_dense_room_gets_cells_of_five_centimetres():
    assert suitable_grid_size(np.random.default_rng(0).uniform(0, 8, (250_000, 3)) * [1, 1, 0]) == 0.05


@pytest.mark.parametrize("coord", [np.ones((1, 3)), np.ones((500, 3)), np.eye(3)])
def test_degenerate_scans_get_some_grid(coord):
    assert 0 < suitable_grid_size(coord) < 1


def test_an_epoch_sees_large_data_once_and_small_data_more_often():
    assert [loop_for([points] * 10, 1000) for points in (100, 2000, 8000, 100_000)] == [1, 8, 16, 100]
