"""The kernels that do several steps in one launch, against the PyTorch forms, which float64 takes."""

import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.models import Geometry
from dm3d_plugin.ops import Packing, offsets, pooling
from dm3d_plugin.ops.resampling import gaussian_gather
from dm3d_plugin.ops.scan import ScanWeights, projected_scan

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.parametrize("backend", ["triton"], indirect=True)]
SIZES, ROWS = [1, 2, 19], 25  # with a class token each


@pytest.fixture
def random(device):
    return lambda *shapes: [torch.randn(shape, device=device) for shape in shapes]


@pytest.fixture
def geometry(backend, device):
    coord = torch.rand(sum(SIZES), 3, device=device)
    return Geometry.search(coord, Packing.from_sizes(SIZES, device), 4, True, radius=0.4)


@pytest.mark.parametrize("filters", [[(4, 0), (5, 2), (3, 1)], [(2, 0), (3, 1)]], ids=str)
def test_several_convolutions_in_one_launch(filters, geometry, random, assert_matches):
    def convolve(x, *weights):
        inputs = [x[:, :5], x[:, 5:], 2 * x[:, 2:7]][: len(filters)]
        all_filters = [ops.Filter(each[1:], each[0], ahead) for each, (_, ahead) in zip(weights, filters, strict=True)]
        return ops.sequence_conv(inputs, all_filters, geometry.packing, silu=True)

    assert_matches(convolve, convolve, random((ROWS, 10), *((taps + 1, 5) for taps, _ in filters)))


@pytest.mark.parametrize(("width", "channels"), [(0.08, 130), (2.0, 3)])
def test_gaussian_gather(width, channels, dtype, geometry, random, assert_matches):
    def both(x, shift, width):
        ball = gaussian_gather(x, geometry.ball, geometry.ball_vectors, shift[:, :3], width[0], geometry.is_point)
        window = gaussian_gather(x, geometry.window, geometry.window_steps[..., None], shift[:, 3:], width[1])
        return torch.cat([ball, window])

    x, shift = random((ROWS, channels), (ROWS, 4))
    x[7] = 0  # where the norm has no slope
    assert_matches(both, both, [(x / channels**0.5).to(dtype), shift.tanh(), x.new_full((2,), width)])


@pytest.mark.parametrize("largest", [1025, 1])
def test_normalised_pool(largest, geometry, random, assert_matches, monkeypatch):
    """The first cloud has one point, and so no spread."""

    def pool(x, alpha, beta):
        return pooling.normalised_pool(x, geometry.nearest, geometry.closeness, alpha, beta, geometry.packing, 1)

    monkeypatch.setattr(pooling, "LARGEST_CLOUD_OF_A_PROGRAM", largest)
    assert_matches(pool, pool, random((ROWS, 130), 260, 260))


def test_the_spread_of_a_cloud_longer_than_a_block(random, device, assert_matches):
    packing = Packing.from_sizes([3, 600], device)

    def definition(moments):
        mean, square = packing.reduce(lambda cloud: cloud.mean(1), moments.sum(2).T / 7).unbind(1)
        count = torch.tensor(packing.sizes, device=device).double() * 7 * 4
        return packing.broadcast(1 / (((square - mean * mean) * count / (count - 1)).sqrt() + 1e-5))

    (values,) = random((603, 2))
    moments = torch.stack([values + 1, values.square() + 3])
    assert_matches(lambda x: torch.ops.dm3d.inverse_spread(x, packing.offset, 7, 4, 0), definition, [moments])


@pytest.mark.parametrize(("hidden", "squeezed", "first"), [(70, 5, 1), (1, 1, 0)])
def test_predict_offsets(hidden, squeezed, first, dtype, random, device, assert_matches):
    def predict(x, *weights):
        identity = torch.eye(hidden, dtype=x.dtype, device=device)  # so that a GPU's product rounds nothing
        layers = list(zip((identity, *weights[1::2]), weights[::2], strict=True))
        return offsets.predict_offsets(x, layers, Packing.from_sizes([2, 70, 5], device), first)

    x, *weights = random((77, hidden), hidden, (squeezed, hidden), squeezed, (hidden, squeezed), hidden, (4, hidden), 4)
    weights = [each / 4 for each in weights]
    weights[2][0] = 3  # so that the squeezed ReLU passes something
    assert_matches(predict, predict, [x.to(dtype), *weights])


def test_a_nan_reaches_the_offsets_of_its_cloud_alone(random, device):
    x, *weights = random((6, 3), (3, 3), 3, (2, 3), 2, (3, 2), 3, (4, 3), 4)
    x[4, 1] = torch.nan
    y = offsets.predict_offsets(
        x, list(zip(weights[::2], weights[1::2], strict=True)), Packing.uniform(2, 3, device), 0
    )
    assert y[:3].isfinite().all() and y[3:].isnan().all()


@pytest.mark.parametrize(("paths", "channels", "dtype"), [(3, 50, torch.float32), (2, 5, torch.bfloat16)], ids=str)
def test_projected_scan(paths, channels, dtype, random, device, assert_matches):
    def scan(u, gain, *stacks):
        weights = [ScanWeights(*each) for each in zip(*stacks, strict=True)]
        with torch.autocast(device.type, torch.bfloat16, enabled=u.dtype == torch.bfloat16):
            return projected_scan(u, gain, weights, Packing.uniform(1, 3, device))

    shapes = (3, channels), (3 + 8, channels), (channels, 3), (4, channels), (channels,), (channels,)
    u, x_proj, *others = random(*((paths, *shape) for shape in shapes))
    assert_matches(scan, scan, [u.to(dtype), torch.rand(3, 1, device=device) + 1, x_proj / channels**0.5, *others])


@pytest.mark.parametrize("parts", [1, 300, 3000])
def test_partial_sums_are_added_up(parts, random, assert_near):
    from dm3d_plugin.ops.kernels.sums import add_up

    (x,) = random((parts, 3, 15))
    assert_near(add_up(x), x.double().sum(0), 1e-5)
