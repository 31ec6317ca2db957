from itertools import product

import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.errors import InputError
from dm3d_plugin.ops import grid_geometry
from dm3d_plugin.ops.grid import cell_max, cell_mean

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


def test_pooling_takes_each_cells_maximum_or_mean(scene):
    (grid,) = ops.build_grids(*scene, 0.3, [0])
    x = torch.randn(sum(SIZES), 5, device=grid.keys.device) - 9
    members = [x[grid.owner == cell] for cell in range(len(grid.keys))]
    assert torch.equal(cell_max(x, grid.owner, len(members)), torch.stack([each.amax(0) for each in members]))
    torch.testing.assert_close(cell_mean(x, grid.owner, len(members)), torch.stack([each.mean(0) for each in members]))


@pytest.mark.parametrize("far", [1400.0, 1e30])
def test_a_scene_beyond_the_grid_is_refused(far, device):
    coord = torch.tensor([[0, 0, 0], [0, far, 0]], device=device)
    with pytest.raises(InputError, match="reach only 1,310"):
        ops.build_grids(coord, ops.Packing.from_sizes([2], device), 0.02, [0, 4])


@pytest.mark.parametrize("loops", [True, False])
def test_nearest_cells_match_a_full_search_of_the_adjacent_parents(scene, loops, monkeypatch):
    if not loops:
        for module in "grid", "grid_geometry":
            monkeypatch.setattr(f"dm3d_plugin.ops.{module}.use_cpu_loops", lambda _: False)
    for grid in ops.build_grids(*scene, 0.07, [0, 1, 2]):
        parents, places, cloud = grid.cells.cpu() >> 1, grid.places.cpu() >> grid.level, clouds_of(grid)
        squared = (places[:, None] - places).square().sum(2)
        is_near = ((parents[:, None] - parents).abs().amax(2) <= 1) & (cloud[:, None] == cloud) & (squared < 1024**2)
        for row, found in enumerate(grid_geometry.nearest_cells(grid, 12).cpu()):
            expected = squared[row, is_near[row]].sort().values[:12].tolist()
            assert squared[row, found].tolist() == expected + [0] * (12 - len(expected)) and is_near[row, found].all()


@pytest.mark.parametrize("loops", [True, False])
def test_heights_are_above_the_lowest_point_of_the_columns_around(scene, loops, monkeypatch):
    monkeypatch.setattr("dm3d_plugin.ops.grid.use_cpu_loops", lambda tensor: loops and tensor.is_cpu)
    coord, packing = scene
    heights = grid_geometry.local_heights(ops.build_grids(coord, packing, 0.05, [0, 2]), (1, 2, 8)).cpu()
    for cloud, found in zip((coord.cpu().double() / 0.05).split(SIZES), heights.split(SIZES), strict=True):
        for width, height in zip((1, 2, 8), found.T, strict=True):
            columns = (cloud.floor() - cloud.floor().amin(0))[:, :2] // width
            is_around = (columns[:, None] - columns).abs().amax(2) <= 1
            expected = cloud[:, 2] - torch.where(is_around, cloud[:, 2], torch.inf).amin(1)
            assert (height - expected).abs().max() < 1 / 256


def test_shapes_tell_a_plane_from_a_volume(device):
    def thinnest(coord):
        (grid,) = ops.build_grids(coord, ops.Packing.from_sizes([len(coord)], device), 0.1, [0])
        return grid_geometry.neighbourhood_shapes(grid, grid_geometry.nearest_cells(grid, 12))[:, -2]

    volume = torch.rand(900, 3, device=device)
    plane = torch.cat([volume[:, :2], volume[:, :2].sum(1, keepdim=True)], 1)
    assert thinnest(plane).max() < 0.15 and thinnest(volume).median() > 1


def test_the_member_table_lists_each_cells_members(scene):
    _, grid = ops.build_grids(*scene, 0.1, [0, 1])
    for cell, members in enumerate(grid_geometry.member_table(grid, 8).tolist()):
        assert set(members) == set((grid.owner == cell).nonzero().flatten().tolist())


def test_skipping_empty_cells_changes_no_convolution(scene, assert_near, monkeypatch):
    monkeypatch.setattr("dm3d_plugin.ops.grid_convolution.ROWS_AT_ONCE", 100)
    (grid,) = ops.build_grids(*scene, 0.05, [0])
    x, weight = torch.randn(len(grid.keys), 4, device=grid.keys.device), torch.randn(27, 4, 3, device=grid.keys.device)
    assert len(x) > 256  # Float32 then skips them on a CPU, and float64 never does.
    dense = ops.grid_conv(x.double(), weight.double(), grid.adjacent)
    assert_near(ops.grid_conv(x, weight, grid.adjacent), dense.float(), 1e-5)
