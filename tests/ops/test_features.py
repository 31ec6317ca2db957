"""The differentiable operators around the scan."""

import copy

import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin import ops
from dm3d_plugin.ops import Neighbours, Packing

SIZES = [1, 2, 37, 5]


def random_neighbours(count, device, source_sizes=SIZES):
    packing, sources = Packing.from_sizes(SIZES, device), Packing.from_sizes(source_sizes, device)
    size = packing.broadcast(torch.tensor(source_sizes, device=device))[:, None]
    index = (torch.rand(packing.rows, count, device=device) ** 3 * size).long()  # some rows are read often
    return Neighbours.of(index + packing.broadcast(sources.starts)[:, None], packing, sources.rows)


@pytest.mark.parametrize(("taps", "lookahead", "silu"), [(4, 0, True), (3, 1, True), (5, 2, False)])
def test_convolution_stays_within_each_sequence(taps, lookahead, silu, dtype, backend, device, assert_matches):
    def ours(x, weight, bias):
        return ops.sequence_conv(
            [x[:, 3:]], [ops.Filter(weight.T, bias, lookahead)], Packing.from_sizes(SIZES, device), silu
        )[0]

    def one_by_one(x, weight, bias):
        padded = [F.pad(sequence.T, (taps - 1 - lookahead, lookahead)) for sequence in x[:, 3:].split(SIZES)]
        y = torch.cat([F.conv1d(sequence, weight[:, None], bias, groups=70).T for sequence in padded])
        return F.silu(y) if silu else y

    x, weight, bias = (torch.randn(shape, device=device) for shape in [(45, 73), (70, taps), (70,)])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(ours, one_by_one, [x.to(dtype), weight, bias])


def test_gather(dtype, backend, device, assert_matches):
    neighbours = random_neighbours(3, device, [4, 1, 9, 30])
    source = torch.randn(44, 130, device=device).to(dtype)
    tolerance = 6e-2 if dtype == torch.bfloat16 else None  # PyTorch sums these gradients in bfloat16 itself
    assert_matches(lambda x: ops.gather(x, neighbours), lambda x: x[neighbours.index], [source], tolerance)


@pytest.mark.parametrize(("count", "channels"), [(9, 130), (1, 3)])
def test_blend(count, channels, dtype, backend, device, assert_matches):
    neighbours = random_neighbours(count, device, [4, 1, 9, 30])
    assert_matches(
        lambda x, weight: ops.weighted_gather(x, neighbours, weight),
        lambda x, weight: (x[neighbours.index] * weight[..., None]).sum(1),
        [torch.randn(44, channels, device=device).to(dtype), torch.randn(45, count, device=device)],
    )


@pytest.mark.parametrize(("count", "channels"), [(4, 70), (3, 5)])
def test_softmax_pool(count, channels, dtype, backend, device, assert_matches):
    neighbours, closeness = random_neighbours(count, device), torch.rand(45, count, device=device)

    def definition(x, scale, alpha, beta):
        own = x[:, None].expand(-1, count, -1)
        e = (alpha * torch.cat([(x[neighbours.index] - own) * scale[:, None, None], own], 2) + beta) * closeness[
            ..., None
        ]
        return (e.softmax(1) * e).sum(1)

    x, scale, (alpha, beta) = (
        torch.randn(shape, device=device) for shape in [(45, channels), (45,), (2, 2 * channels)]
    )
    inputs = [x.to(dtype), scale, alpha, beta]
    assert_matches(lambda x, *rest: ops.softmax_pool(x, neighbours, closeness, *rest), definition, inputs)


def test_cross_gate(dtype, backend, device, assert_matches):
    def definition(y, gates):
        outputs = torch.cat([y[:2] * F.silu(torch.stack(gates.chunk(2, 1))), y[2:]])
        return (outputs * (outputs.sigmoid().sum(0) - outputs.sigmoid()) / 2).transpose(0, 1).flatten(1)

    inputs = [torch.randn(shape, device=device).to(dtype) for shape in [(3, 11, 130), (11, 260)]]
    assert_matches(lambda y, gates: ops.cross_gate(y, gates.chunk(2, 1)), definition, inputs)


def test_difference_means_and_moments(dtype, backend, device, assert_matches):
    neighbours, x = random_neighbours(4, device), torch.randn(45, 130, device=device).to(dtype)

    def means(x):
        differences = x[neighbours.index] - x[:, None]
        return torch.stack([differences, differences.abs()]).mean(2)

    def moments(x):
        differences = x[neighbours.index] - x[:, None]
        return torch.stack([differences, differences.square()], 1).mean((2, 3))

    assert_matches(lambda x: ops.difference_means(x, neighbours), means, [x])
    assert_matches(lambda x: ops.difference_moments(x, neighbours), moments, [x])


def test_largest(dtype, backend, device, assert_matches):
    distinct = torch.rand(7, 5, 130, device=device).argsort(1) - 3
    assert_matches(ops.group_max, lambda x: x.amax(1), [distinct.to(dtype)])


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_relu(training, backend, device, assert_matches, assert_near):
    norm = torch.nn.BatchNorm1d(130).to(device).train(training)
    for tensor in norm.weight, norm.bias, norm.running_var:
        tensor.data.uniform_(0.1, 1)
    norm.running_mean.fill_(20)
    exact = copy.deepcopy(norm).double()

    def definition(x, shift):
        return exact((x + shift[:, None]).flatten(0, 1)).relu().view_as(x)

    inputs = [torch.randn(7, 3, 130, device=device) + 20, torch.randn(7, 130, device=device)]
    assert_matches(lambda x, shift: ops.batch_norm_relu(x, shift, norm), definition, inputs)
    ops.batch_norm_relu(*inputs, norm).square().sum().backward()
    definition(*(each.double() for each in inputs)).square().sum().backward()
    for name, wanted in exact.state_dict(keep_vars=True).items():
        ours = getattr(norm, name)
        assert_near(*((ours.grad, wanted.grad) if wanted.requires_grad else (ours, wanted)), 2e-5, name)


def test_grid_convolution(backend, device, assert_matches):
    (grid,) = ops.build_grids(torch.rand(45, 3, device=device), Packing.from_sizes(SIZES, device), 0.3, [0])
    assert_matches(
        lambda x, weight: ops.grid_conv(x, weight, grid.adjacent),
        lambda x, weight: torch.einsum("tkc,kcd->td", F.pad(x, (0, 0, 0, 1))[grid.adjacent], weight),
        [torch.randn(len(grid.keys), 5, device=device), torch.randn(27, 5, 7, device=device)],
    )
