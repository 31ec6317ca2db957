import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.export.operators import neighbour_max as exported_form
from dm3d_plugin.ops.neighbour_max import neighbour_max_reference


def table(rows, sources, width, device):
    packing = ops.Packing.uniform(1, rows, device)
    return ops.Neighbours.of(torch.randint(sources, (rows, width), device=device), packing, sources)


@pytest.mark.parametrize("rows, sources, width, relative", [(19, 19, 5, True), (7, 23, 12, False), (3, 3, 1, True)])
def test_outputs_and_gradients_with_ties_and_repeats(
    backend, device, dtype, assert_matches, rows, sources, width, relative
):
    neighbours = table(rows, sources, width, device)
    source = torch.randint(-4, 5, (sources, 37), device=device).to(dtype)
    if width == 1:
        neighbours = ops.Neighbours.of(torch.tensor([[1], [2], [1]], device=device), ops.Packing.uniform(1, 3, device))
    assert_matches(
        lambda x: ops.neighbour_max(x, neighbours, relative),
        lambda x: neighbour_max_reference(x, neighbours.index, relative),
        [source],
    )
    with torch.no_grad():
        assert torch.equal(ops.neighbour_max(source, neighbours, relative), exported_form(source, neighbours, relative))


def test_nan_is_passed_on(backend, device):
    source = torch.tensor([[1.0], [torch.nan], [2.0]], device=device)
    neighbours = ops.Neighbours.of(
        torch.tensor([[0, 1, 2], [0, 2, 0]], device=device), ops.Packing.uniform(1, 2, device), 3
    )
    assert ops.neighbour_max(source, neighbours).isnan().flatten().tolist() == [True, False]
