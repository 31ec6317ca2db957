"""The substitutes against the ordinary operators, on the inputs where they could part: ties, NaN, too few points."""

import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.export.operators import SUBSTITUTES
from dm3d_plugin.ops.substitution import substitute


def both(operator, *arguments):
    with ops.use_backend("torch"), torch.no_grad():
        with substitute(SUBSTITUTES):
            actual = operator(*arguments)
        return actual, operator(*arguments)


def lattice(size):
    """Many equal distances, and repeated points."""
    coord = torch.randint(4, (size, 3), generator=torch.Generator().manual_seed(size)) / 4
    return coord, ops.Packing.uniform(1, size, "cpu")


@pytest.mark.parametrize("size", [1, 3, 200])
def test_sampling_settles_ties_alike(size):
    assert torch.equal(*both(ops.farthest_points, *lattice(size), 80))


@pytest.mark.parametrize("size", [2, 5, 200])
def test_searches_settle_ties_alike_and_never_find_a_class_token(size):
    coord, packing = lattice(size)
    coord[0] = torch.nan
    assert torch.equal(*both(ops.nearest_neighbours, coord, packing, coord, packing, 8))
    assert torch.equal(*both(ops.ball_neighbours, coord, packing, coord, packing, 4, 0.3))


def test_a_high_index_never_outweighs_the_smallest_step_in_distance():
    coord = torch.full((100_000, 3), 9.0)
    coord[0], coord[-1] = torch.tensor([1.0, 2**-11.5, 0]), torch.tensor([1.0, 0, 0])
    one, many = ops.Packing.uniform(1, 1, "cpu"), ops.Packing.uniform(1, len(coord), "cpu")
    actual, expected = both(ops.nearest_neighbours, torch.zeros(1, 3), one, coord, many, 3)
    assert actual.tolist() == expected.tolist() == [[99_999, 0, 1]]


def test_scan(assert_near):
    torch.manual_seed(0)
    u, step, bc = torch.randn(3, 11, 6), torch.randn(3, 11, 6), torch.randn(3, 11, 8)
    weights = -torch.rand(3, 6, 4), torch.randn(3, 6), torch.randn(3, 6)
    assert_near(*both(ops.selective_scan, u, step, bc, *weights, ops.Packing.uniform(1, 11, "cpu")), 1e-5)


def test_substitution_ends_with_its_block_even_after_an_error():
    coord, packing = lattice(3)
    with pytest.raises(ZeroDivisionError), substitute({ops.farthest_points: lambda *arguments: 1 / 0}):
        ops.farthest_points(coord, packing, 2)
    assert ops.farthest_points(coord, packing, 2).shape == (1, 2)
