"""The fused loops for a CPU, against the PyTorch forms, which float64 takes."""

import numba
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dm3d_plugin import ops
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import DeformableMambaBlock, Geometry
from dm3d_plugin.ops import Neighbours, Packing
from dm3d_plugin.ops.continuity import continuity_gain
from dm3d_plugin.ops.cpu import compiling, threads
from dm3d_plugin.ops.differences import difference_context
from dm3d_plugin.ops.gating import gated_projection
from dm3d_plugin.ops.pooling import normalised_pool
from dm3d_plugin.ops.resampling import gaussian_gather
from dm3d_plugin.ops.scan import ScanWeights, projected_scan

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("backend", ["torch"], indirect=True)]
SIZES, ROWS = [1, 2, 37, 16], 60  # with a class token each


@pytest.fixture(params=[1, 3], ids="{} threads".format, autouse=True)
def thread_count(request, monkeypatch):
    monkeypatch.setattr(threads, "WORK_WORTH_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.fixture
def geometry():
    return Geometry.search(torch.rand(sum(SIZES), 3), Packing.from_sizes(SIZES, "cpu"), 4, True, radius=0.4)


def random(*shapes):
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("channels", [3, 50])
def test_normalised_pool(channels, geometry, assert_matches):
    def pool(x, alpha, beta):
        return normalised_pool(x, geometry.nearest, geometry.closeness, alpha, beta, geometry.packing, geometry.first)

    assert_matches(pool, pool, random((ROWS, channels), 2 * channels, 2 * channels))


@pytest.mark.parametrize("channels", [3, 50])
def test_difference_context(channels, geometry, assert_matches):
    def context(x):
        return torch.stack(difference_context(x, geometry.ball, geometry.is_point, 0.1))

    assert_matches(context, context, random((ROWS, channels)))


@pytest.mark.parametrize("width", [0.08, 2.0])
def test_gaussian_gather(width, geometry, assert_matches):
    def both(x, offsets, width):
        x = gaussian_gather(x, geometry.ball, geometry.ball_vectors, offsets[:, :3], width, geometry.is_point)
        return gaussian_gather(x, geometry.window, geometry.window_steps[..., None], offsets[:, 3:], width)

    x, offsets = random((ROWS, 50), (ROWS, 4))
    x[5] = 0  # where the norm has no slope
    assert_matches(both, both, [x / 5, offsets.tanh(), torch.tensor(width)])


def test_continuity_gain(geometry, assert_matches):
    def gain(displacement):
        return continuity_gain(geometry.stride, displacement, geometry.follows_point)

    geometry.stride[10] = 0
    displacement = torch.randn(ROWS, 3) / 3
    displacement[10] = displacement[9]
    assert_matches(gain, gain, [displacement])


@pytest.mark.parametrize(("groups", "size"), [(7, 6), (1, 1), (2, 20)])
def test_gated_projection(groups, size, assert_matches):
    def fuse(scanned, gates, mix, weight):
        return gated_projection(scanned, gates.chunk(2, 1), mix, weight)

    inner = groups * size
    scanned, gates, *weights = random((3, 37, inner), (37, 2 * inner), (groups, size, 3 * size), (5, inner))
    gates[0, :2] = torch.tensor([-200.0, 200.0])
    assert_matches(fuse, fuse, [scanned, gates, *weights])


@pytest.mark.parametrize(("channels", "has_gain"), [(5, False), (270, True)])
def test_projected_scan(channels, has_gain, geometry, assert_matches):
    def scan(u, gain, *stacks):
        weights = [ScanWeights(*each) for each in zip(*stacks, strict=True)]
        y = projected_scan(u, gain if has_gain else None, weights, geometry.packing)
        return y if has_gain else y + gain

    u, x_proj, *others = random((2, ROWS, channels), (2, 3 + 8, channels), (2, channels, 3), (2, 4, channels))
    vectors = random((2, channels), (2, channels))
    assert_matches(scan, scan, [u, torch.rand(ROWS, 1) + 1, x_proj / channels**0.5, *others, *vectors])


def test_a_sequence_longer_than_a_task_is_convolved_whole(assert_matches):
    def convolve(x, weight, bias):
        return ops.sequence_conv([x], [ops.Filter(weight, bias, 2)], Packing.from_sizes([1100, 3], "cpu"), silu=True)

    assert_matches(convolve, convolve, random((1103, 3), (5, 3), 3))


def test_a_block_under_bfloat16_and_one_that_is_watched_give_the_same(geometry, assert_near):
    block, x = DeformableMambaBlock(12).eval(), torch.randn(ROWS, 12, requires_grad=True)

    def run():
        y = block(x, geometry)
        return torch.cat([y, *torch.autograd.grad(y.square().sum(), x)], 1)

    with torch.autocast("cpu", torch.bfloat16):
        rounded = run()
    with FlopCounterMode(display=False) as flops:
        watched = block(x.detach(), geometry)
    assert_near(rounded, run(), 0.1)
    assert_near(watched, block(x, geometry), 1e-5)
    assert flops.get_flop_counts()["Global"][torch.ops.aten.convolution] > 0


def test_a_nan_reaches_the_result_and_stays_in_its_cloud(geometry):
    x = torch.randn(ROWS, 12)
    x[-3, 0] = torch.nan
    y = DeformableMambaBlock(12)(x, geometry)
    assert y[-3].isnan().all() and y[:-17].isfinite().all()


def test_tables_and_rows_that_do_not_fit_are_refused(geometry):
    with pytest.raises(InputError, match="59 rows"):
        DeformableMambaBlock(12)(torch.randn(ROWS - 1, 12), geometry)
    for row in -1, 4:
        with pytest.raises(IndexError, match="does not fit"):
            ops.weighted_gather(torch.ones(4, 2), Neighbours(torch.tensor([[0, row]])), torch.ones(1, 2))


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert compiling.compiled(lambda x: x + 1)(2) == 3
