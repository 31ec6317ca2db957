from functools import partial

import pytest
import torch

from dm3d_plugin.models.fusion import GatedFusion
from dm3d_plugin.ops import Packing, selective_scan
from dm3d_plugin.ops.scan import selective_scan_reference


def scan_inputs(rows, channels, states, device, dtype=torch.float32, paths=2):
    u, raw_step = torch.randn(2, paths, rows, channels, device=device).to(dtype)
    A = -torch.rand(paths, channels, states, device=device).mul(4).sub(2).exp()
    skip, bias = torch.randn(2, paths, channels, device=device)
    return [u, raw_step, torch.randn(paths, rows, 2 * states, device=device).to(dtype), A, skip, bias - 2]


def operators(sizes, device):
    packing = Packing.from_sizes(sizes, device)
    return partial(selective_scan, packing=packing), partial(selective_scan_reference, packing=packing)


@pytest.mark.parametrize(
    ("sizes", "channels", "states"),
    [([9, 9], 70, 16), ([2] * 9, 5, 3), ([1, 7, 8, 9, 2], 33, 16), ([35], 1, 1), ([27, 27], 3, 20)],
)
def test_matches_the_reference_on_awkward_sizes(sizes, channels, states, backend, device, assert_matches):
    assert_matches(*operators(sizes, device), scan_inputs(sum(sizes), channels, states, device))


def test_every_precision(dtype, backend, device, assert_matches):
    assert_matches(*operators([11, 6], device), scan_inputs(17, 8, 16, device, dtype))


def test_packed_sequences_equal_separate_runs(backend, device, assert_matches):
    sizes = [1, 63, 64, 65, 300]
    assert_matches(*operators(sizes, device), scan_inputs(sum(sizes), 4, 4, device, paths=1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize(("sizes", "channels"), [([129] * 32, 200), ([2049] * 2, 768), ([3000, 17, 900], 64)])
def test_long_and_wide_scans_stay_accurate(sizes, channels, backend, device, assert_matches):
    assert_matches(*operators(sizes, device), scan_inputs(sum(sizes), channels, 16, device, paths=3), 1e-4)


def test_strong_decay_leaves_no_noise_in_the_gradient_of_a(backend, device, assert_matches):
    inputs = scan_inputs(20, 4, 16, device)
    inputs[3], inputs[5] = inputs[3] - 2, inputs[5] + 10
    assert_matches(*operators([20], device), inputs)


def test_a_float16_scan_may_exceed_the_range_of_float16(backend, device, assert_near):
    u, raw_step, bc, *weights = scan_inputs(12, 4, 16, device, torch.float16)
    inputs = [u.fill_(51), raw_step.fill_(11), bc.fill_(19), *weights]
    scan, reference = operators([12], device)
    expected = reference(*(each.double() for each in inputs))
    assert expected.max() > 1e6
    assert_near(scan(*inputs), expected, 1e-5)


def test_a_float16_scan_beyond_its_range_gives_a_finite_loss_and_gradients(backend, device):
    u, raw_step, bc, *weights = scan_inputs(12, 6, 16, device, torch.float16, paths=3)
    inputs = [each.requires_grad_() for each in (u.fill_(51), raw_step.uniform_(-11, 11), bc.fill_(19))]
    gate, packing = torch.full_like(u[0], 110).requires_grad_(), Packing.from_sizes([12], device)
    with torch.autocast(device.type, torch.float16):
        fused = GatedFusion(4, 6, paths=3).to(device)(selective_scan(*inputs, *weights, packing), [gate, gate], packing)
        loss = torch.nn.functional.layer_norm(fused, [4])[:, 0].sum()
    assert fused.abs().max() > 65504 and loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, [*inputs, gate]))


def test_the_cpu_scan_keeps_no_state_per_step(assert_matches):
    inputs = scan_inputs(3 * 70, 200, 16, "cpu")
    scan, reference = operators([70] * 3, "cpu")
    assert_matches(scan, reference, inputs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        scan(*(each.requires_grad_() for each in inputs))
    assert max(saved) <= inputs[0].numel() * 16 / 8


def test_a_wrong_shape_is_named():
    inputs = scan_inputs(5, 4, 2, "cpu")
    with pytest.raises(ValueError, match=r"u is \(2, 5, 4\)"):
        selective_scan(*inputs, Packing.from_sizes([6], "cpu"))
