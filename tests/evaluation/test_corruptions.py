import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.evaluation.corruptions import CORRUPTIONS, Corrupted

COORD = F.normalize(torch.randn(200, 3, generator=torch.Generator().manual_seed(0)))
SPHERE = {"coord": COORD, "feat": torch.cat([COORD, COORD], 1), "segment": torch.arange(200), "name": "sphere"}
SIZES = {"drop_scattered": 50, "drop_clusters": 100, "add_scattered": 210, "add_clusters": 300}


def corrupted(name, seed=0):
    return Corrupted([SPHERE], name, CORRUPTIONS[name][1][-1], seed, ["coord", "normal"])[0]


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_is_seeded_and_keeps_labels_with_their_points(name):
    sample = corrupted(name)
    assert torch.equal(sample["feat"], corrupted(name)["feat"])
    assert not torch.equal(sample["coord"], corrupted(name, seed=1)["coord"])
    assert len(sample["segment"]) == SIZES.get(name, 200) and torch.equal(sample["feat"][:, :3], sample["coord"])
    own = sample["segment"] >= 0
    assert own.sum() == min(200, len(own))
    moves = name in ("rotate", "jitter", "scale")
    assert torch.equal(sample["coord"][own], COORD[sample["segment"][own]]) != moves


def test_rotation_has_its_angle_and_normals_follow_the_surface():
    rotated, scaled = corrupted("rotate"), corrupted("scale")
    assert (rotated["coord"] * COORD).sum(1).min().acos().rad2deg() == pytest.approx(30, abs=0.1)
    torch.testing.assert_close(rotated["feat"][:, 3:], rotated["coord"])
    factors = scaled["coord"][0] / COORD[0]
    torch.testing.assert_close(scaled["feat"][:, 3:], F.normalize(scaled["coord"] / factors**2))
    assert scaled["coord"].norm(dim=1).max() == pytest.approx(1)
