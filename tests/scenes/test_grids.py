from itertools import product

import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.errors import InputError

SIZES = (300, 1, 40)
STEPS = torch.tensor(list(product((-1, 0, 1), repeat=3)))


@pytest.fixture
def scene(device):
    coord = torch.rand(sum(SIZES), 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1.3, 0.9, 0.3]) - 0.4
    return coord.to(device), ops.Packing.from_sizes(SIZES, device)


def clouds_of(grid):
    return torch.arange(len(grid.sizes)).repeat_interleave(torch.tensor(grid.sizes))


def test_each_point_lies_in_its_cell_at_every_level(scene):
    coord, packing = scene
    cells = (coord.cpu().double() / 0.1).floor().long().split(SIZES)
    cells, owner = torch.cat([cloud - cloud.amin(0) for cloud in cells]), torch.arange(len(coord))
    for grid in ops.build_grids(coord, packing, 0.1, [0, 1, 3]):
        owner = grid.owner.cpu()[owner]
        assert torch.equal(grid.cells.cpu().long()[owner], cells >> grid.level)
        assert torch.equal(clouds_of(grid)[owner], clouds_of(packing))
        assert grid.sizes == tuple(len(cloud.unique(dim=0)) for cloud in (cells >> grid.level).split(SIZES))


def test_adjacent_and_nearest_cells_match_a_full_search(scene):
    for grid in ops.build_grids(*scene, 0.1, [0, 1, 2]):
        cells, cloud, places = grid.cells.cpu(), clouds_of(grid).tolist(), grid.places.cpu()
        rows = {(cloud[row], *cell): row for row, cell in enumerate(cells.tolist())}
        nearest = grid.nearest(4).tolist()
        for row, found in enumerate(grid.adjacent.tolist()):
            assert found == [rows.get((cloud[row], *cell), len(cells)) for cell in (cells[row] + STEPS).tolist()]
            occupied = [other for other in found if other < len(cells)]
            occupied.sort(key=lambda other: int((places[other] - places[row]).square().sum()))
            assert nearest[row] == (occupied + [row] * 3)[:4]


@pytest.mark.parametrize("name", ops.GRID_ORDERS)
def test_an_order_follows_its_curve_within_each_cloud(scene, name):
    (grid,) = ops.build_grids(*scene, 0.1, [0])
    cells = grid.cells[:, [1, 0, 2]] if "trans" in name else grid.cells
    expected = ops.curve_order(cells.float(), grid.packing, 1.0, name.split("-")[0])
    if "reversed" in name:
        expected = torch.cat([cloud.flip(0) for cloud in expected.split(grid.sizes)])
    assert torch.equal(grid.order(name), expected)


def test_the_convolution_and_its_gradients_match_a_dense_one(scene, assert_near, monkeypatch):
    monkeypatch.setattr("dm3d_plugin.ops.grid_convolution.GATHERED_AT_ONCE", {"cpu": 1, "cuda": 1})
    coord, _ = scene
    (grid,) = ops.build_grids(coord, ops.Packing.from_sizes([len(coord)], coord.device), 0.05, [0])
    assert len(grid.keys) > 256  # so that it takes several steps
    like = {"dtype": torch.float64, "device": coord.device, "requires_grad": True}
    x, weight, where = torch.randn(len(grid.keys), 2, **like), torch.randn(27, 2, 3, **like), tuple(grid.cells.long().T)
    dense = x.new_zeros(*(grid.cells.amax(0) + 1).tolist(), 2).index_put(where, x).permute(3, 0, 1, 2)
    kernel = weight.permute(2, 1, 0).unflatten(2, (3, 3, 3))
    results = ops.grid_conv(x, weight, grid.adjacent), torch.conv3d(dense, kernel, padding=1).permute(1, 2, 3, 0)[where]
    ours, theirs = ([y, *torch.autograd.grad(y.sin().sum(), (x, weight))] for y in results)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected, 1e-12)


def test_pooling_takes_each_cells_maximum(scene):
    (grid,) = ops.build_grids(*scene, 0.3, [0])
    x = torch.randn(sum(SIZES), 5, device=grid.keys.device) - 9
    assert torch.equal(grid.pool(x), torch.stack([x[grid.owner == cell].amax(0) for cell in range(len(grid.keys))]))


@pytest.mark.parametrize("far", [1400.0, 1e30])
def test_a_scene_beyond_the_grid_is_refused(far, device):
    coord = torch.tensor([[0, 0, 0], [0, far, 0]], device=device)
    with pytest.raises(InputError, match="reach only 1,310"):
        ops.build_grids(coord, ops.Packing.from_sizes([2], device), 0.02, [0, 4])
