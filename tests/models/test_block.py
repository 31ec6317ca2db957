"""The mathematics of the block's parts and of their variants."""

import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.models import DeformableMambaBlock, Geometry
from dm3d_plugin.models.decoder import EdgeConv
from dm3d_plugin.models.fusion import FrequencyFusion
from dm3d_plugin.models.reordering import GlobalReordering, HardReordering, WideReordering, WindowReordering
from dm3d_plugin.models.resampling import NearestResampling
from dm3d_plugin.ops import Neighbours, Packing, cross_gate

G = 20
INNER = slice(4, G - 4)  # the slots whose window is not clamped


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def geometry_of(sizes=(G,), **options):
    return Geometry.search(torch.rand(sum(sizes), 3).double(), Packing.from_sizes(sizes, "cpu"), **options)


def features_and_shift():
    return torch.randn(G, 3).double(), torch.rand(G).double() * 2 - 1


def test_gdr_snaps_to_the_nearest_slot_as_sigma_vanishes():
    f, shift = features_and_shift()
    nearest = (torch.arange(G) + shift).round().long().clamp(0, G - 1)
    torch.testing.assert_close(WindowReordering(sigma=1e-4)(f, shift, geometry_of()), f[nearest])


def test_gdr_averages_its_window_as_sigma_grows():
    f, shift = features_and_shift()
    window = (torch.arange(G)[:, None] + torch.arange(-4, 5)).clamp(0, G - 1)
    torch.testing.assert_close(WindowReordering(sigma=1e6)(f, shift, geometry_of()), f[window].mean(1))
    torch.testing.assert_close(GlobalReordering(sigma=1e6)(f, shift, geometry_of()), f.mean(0).expand(G, 3))


def test_gdr_gradient_matches_the_closed_form():
    """dW_ij / dΔt_i = W_ij (j - Σ_k W_ik k) / σ²"""
    (f, shift), sigma = features_and_shift(), 0.5
    (gradient,) = torch.autograd.grad(WindowReordering(sigma)(f, shift.requires_grad_(), geometry_of()).sum(), shift)
    slot = (torch.arange(G)[:, None] + torch.arange(-4, 5)).clamp(0, G - 1)
    weight = torch.softmax(-(((torch.arange(G) + shift)[:, None] - slot) ** 2) / (2 * sigma**2), 1)
    slope = weight * (slot - (weight * slot).sum(1, keepdim=True)) / sigma**2
    torch.testing.assert_close(gradient, (slope * f.sum(1)[slot]).sum(1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("sigma", [0.2, 0.5])
def test_the_window_equals_the_global_form_away_from_the_ends(sigma):
    f, shift = features_and_shift()
    windowed, whole = (kind(sigma)(f, shift, geometry_of()) for kind in (WindowReordering, GlobalReordering))
    torch.testing.assert_close(windowed[INNER], whole[INNER])


def test_wide_reordering_reaches_further():
    f, wide = features_and_shift()[0], WideReordering(sigma=0.01, reach=4)
    assert 2 * wide.window_radius + 1 == 2 * 4 + 7
    moved = wide(f, torch.full((G,), 4.0).double(), geometry_of(window_radius=wide.window_radius))
    torch.testing.assert_close(moved[:-4], f[4:])


def test_hard_reordering_sorts_each_cloud_behind_its_class_token():
    shift = torch.tensor([0.9, -0.9, 0.9, -0.9, 0, 0.9, -0.9], requires_grad=True)
    moved = HardReordering()(torch.arange(7.0)[:, None], shift, geometry_of([3, 2], class_token=True))
    assert moved.flatten().tolist() == [0, 1, 3, 2, 4, 6, 5]
    assert not moved.requires_grad


def test_gkr_reads_the_three_tokens_nearest_to_the_moved_point():
    geometry, f, displacement = geometry_of(), torch.randn(G, 5).double(), torch.randn(G, 3).double() / 4
    distance, index = (geometry.coord[None] - (geometry.coord + displacement)[:, None]).norm(dim=2).topk(3, 1, False)
    expected = f + (torch.softmax(-(distance**2) / (2 * 0.3**2), 1)[..., None] * f[index]).sum(1)
    torch.testing.assert_close(NearestResampling(sigma=0.3)(f, displacement, geometry), expected)


def test_frequency_fusion_matches_grouped_convolutions_and_a_shuffle():
    fusion, scanned, gates = FrequencyFusion(6, 12, paths=3), torch.randn(3, G, 12), list(torch.randn(2, G, 12))
    mixed = F.conv1d(cross_gate(scanned, gates).T[None], fusion.mix.flatten(0, 1)[..., None], groups=2)
    spectrum = torch.fft.fft(F.channel_shuffle(mixed, 2))
    parts = torch.cat([spectrum.real, spectrum.imag], 1)
    filtered = F.conv1d(parts, fusion.spectral_mix.flatten(0, 1)[..., None], groups=2)
    expected = fusion.out_proj(torch.fft.ifft(torch.complex(*filtered.chunk(2, 1))).real[0].T)
    torch.testing.assert_close(fusion(scanned, gates, Packing.uniform(1, G, "cpu")), expected)


def test_edge_convolution_matches_its_definition():
    edge, source, own = EdgeConv(5, 8), torch.randn(2 * 6, 5), torch.randn(2 * 9, 5)
    edge.norm.weight.data.normal_()
    index = torch.randint(6, (2, 9, 4)).add(torch.tensor([0, 6])[:, None, None]).flatten(0, 1)
    inputs = torch.cat([source[index] - own[:, None], own[:, None].expand(-1, 4, -1)], 2)
    expected = F.leaky_relu(edge.norm(edge.proj(inputs).view(2, 9, 4, 8).movedim(3, 1)), 0.2).amax(3).mT.flatten(0, 1)
    torch.testing.assert_close(edge(source, own, Neighbours(index), 2), expected)


@pytest.mark.parametrize("class_token", [False, True])
def test_nothing_crosses_between_packed_clouds(class_token):
    block, sizes = DeformableMambaBlock(12), [1, 63, 5, 64]
    clouds = [(torch.rand(size, 3), torch.randn(size + class_token, 12, requires_grad=True)) for size in sizes]

    def run(clouds):
        coord, x = (torch.cat(each) for each in zip(*clouds, strict=True))
        packing = Packing.from_sizes([len(cloud) for cloud, _ in clouds], "cpu")
        y = block(x, Geometry.search(coord, packing, class_token=class_token, radius=0.3))
        return torch.cat([y, *torch.autograd.grad(y.square().sum(), x)], 1)

    torch.testing.assert_close(run(clouds), torch.cat([run([cloud]) for cloud in clouds]), rtol=1e-3, atol=1e-3)
