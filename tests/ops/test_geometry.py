"""Sampling, neighbours and order, against plain loops. Clouds lie on a lattice, so ties abound."""

import itertools

import numpy as np
import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.errors import InputError
from dm3d_plugin.ops import Packing
from dm3d_plugin.ops.ordering import curve_index

BATCHES = [[40, 40], [1, 3, 70, 33], [200, 2, 2, 2]]


def lattice_clouds(sizes, device):
    clouds = [torch.randint(-4, 5, (size, 3)) / 7 for size in sizes]
    starts = np.cumsum([0, *sizes])
    return [cloud.numpy() for cloud in clouds], starts, torch.cat(clouds).to(device), Packing.from_sizes(sizes, device)


def squared_distances(cloud, point):
    x, y, z = ((cloud - point) ** 2).T
    return x + y + z


@pytest.mark.parametrize("sizes", [*BATCHES, [17000, 5]])
def test_farthest_points(sizes, backend, device):
    clouds, starts, coord, packing = lattice_clouds(sizes, device)
    if sizes[0] > 16384:
        clouds[0][-1] = coord[sizes[0] - 1] = 9  # far away, and past what fits in registers
    for cloud, start, ours in zip(clouds, starts, ops.farthest_points(coord, packing, 12).tolist(), strict=False):
        chosen = [0]
        while len(chosen) < 12:
            chosen.append(np.min([squared_distances(cloud, cloud[i]) for i in chosen], 0).argmax())
        assert ours == [start + i for i in chosen]


@pytest.mark.parametrize("sizes", BATCHES)
def test_nearest_and_ball_neighbours(sizes, backend, device):
    clouds, starts, coord, packing = lattice_clouds(sizes, device)
    query = coord[ops.evenly_spaced(packing, 5).flatten()]
    queries = Packing.uniform(len(sizes), 5, device)
    nearest = ops.nearest_neighbours(query, queries, coord, packing, 6).tolist()
    ball = ops.ball_neighbours(query, queries, coord, packing, 6, 0.5).tolist()
    for row, point in enumerate(query.cpu().numpy()):
        distance, start = squared_distances(clouds[row // 5], point), starts[row // 5]
        for ours, found in (nearest, distance.argsort(kind="stable")), (ball, np.flatnonzero(distance < 0.25)):
            assert ours[row] == [start + i for i in [*found, *[found[0]] * 6][:6]]


def test_a_nan_point_finds_the_first_row_and_is_never_found(backend, device):
    coord = torch.tensor([[torch.nan] * 3, [0, 0, 0], [1, 0, 0]] * 2, device=device)
    packing = Packing.uniform(2, 3, device)
    assert ops.nearest_neighbours(coord, packing, coord, packing, 3)[3:].tolist() == [[3, 3, 3], [4, 5, 4], [5, 4, 5]]


def test_the_hilbert_curve_steps_to_an_adjacent_cell_and_skips_none(backend, device):
    cells = torch.tensor(list(itertools.product(range(8), repeat=3)), dtype=torch.int32, device=device)
    index, order = curve_index(cells, "hilbert").sort()
    assert index.tolist() == list(range(512))
    assert (cells[order].diff(dim=0).abs().sum(1) == 1).all()


def test_curve_indices_over_the_whole_range(backend, device):
    cells = torch.randint(0, 65536, (200, 3), dtype=torch.int32)
    bits = ["".join(map("".join, zip(*(f"{axis:016b}" for axis in cell), strict=True))) for cell in cells.tolist()]
    assert curve_index(cells.to(device), "z").tolist() == [int(each, 2) for each in bits]
    ours = curve_index(cells.to(device), "hilbert").cpu()
    with ops.use_backend("torch"):
        assert torch.equal(ours, curve_index(cells, "hilbert"))


def test_each_cloud_is_ordered_on_its_own_grid(backend, device):
    clouds, starts, coord, packing = lattice_clouds([30, 1, 50], device)
    coord[:30] -= 100
    alone = ops.curve_order(coord[31:], Packing.uniform(1, 50, device), 0.1)
    assert torch.equal(ops.curve_order(coord, packing, 0.1)[31:], alone + 31)


def test_evenly_spaced_thins_large_clouds_and_repeats_small_ones():
    assert ops.evenly_spaced(Packing.from_sizes([8, 2, 4], "cpu"), 4).tolist() == [
        [0, 2, 4, 6],
        [8, 8, 9, 9],
        [10, 11, 12, 13],
    ]


def test_an_empty_cloud_is_named():
    with pytest.raises(InputError, match="Cloud 1 of the batch is empty"):
        Packing.from_offset(torch.tensor([4, 4, 9]))


@pytest.mark.parametrize("sizes", [*BATCHES, [2500, 9]])
def test_the_cpu_loops_choose_the_rows_that_the_operators_do(sizes, monkeypatch):
    _, _, coord, packing = lattice_clouds(sizes, "cpu")

    def choices():
        with ops.use_backend("torch"):
            nearest = ops.nearest_neighbours(coord, packing, coord, packing, 5)
            ball = ops.ball_neighbours(coord, packing, coord, packing, 5, 0.3)
            return nearest.tolist(), ball.tolist(), ops.farthest_points(coord, packing, 50).tolist()

    looped = choices()
    for module in ops.neighbours, ops.sampling:
        monkeypatch.setattr(module, "use_cpu_loops", lambda tensor: False)
    assert choices() == looped
