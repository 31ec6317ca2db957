import copy

import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin import ops
from dm3d_plugin.ops.neighbours import search_reference


def test_gelu(assert_matches):
    assert_matches(ops.gelu, F.gelu, [torch.linspace(-12, 12, 37 * 5).view(5, 37).T], 1e-6)
    assert ops.gelu(torch.tensor([torch.nan])).isnan()


@pytest.mark.parametrize("after", ["nothing", "residual", "relu"])
def test_batch_norm_and_its_statistics(assert_matches, after):
    torch.manual_seed(0)
    ours = torch.nn.BatchNorm1d(21)
    exact = copy.deepcopy(ours).double()

    def through(norm):
        def call(x, weight, bias, *residual):
            norm._parameters.update(weight=weight, bias=bias)
            return ops.batch_norm(x, norm, *residual, relu=after == "relu")

        return call

    inputs = [torch.randn(70, 21) + 30, torch.randn(21), torch.randn(21), torch.randn(70, 21)]
    assert_matches(through(ours), through(exact), inputs[: 3 + (after == "residual")])
    torch.testing.assert_close(dict(ours.named_buffers()), dict(exact.float().named_buffers()))


@pytest.mark.parametrize("size, count, cells", [(700, 12, 1000), (700, 40, 6), (300, 3, 2), (20, 32, 9), (1, 2, 2)])
def test_the_cpus_search_settles_ties_as_the_reference_does(size, count, cells):
    coord = torch.randint(cells, (size, 3), generator=torch.Generator().manual_seed(0)).float()
    coord[5::7] = torch.nan
    packing = ops.Packing.uniform(1, size, "cpu")
    expected = search_reference(coord[None], coord[None], count, torch.inf, True)[0]
    assert torch.equal(ops.nearest_neighbours(coord, packing, coord, packing, count), expected)
