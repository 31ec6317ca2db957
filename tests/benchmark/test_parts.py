import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

from dm3d_plugin import build_model, ops
from dm3d_plugin.benchmark import baselines, cases
from dm3d_plugin.benchmark.counting import count_macs
from dm3d_plugin.benchmark.inputs import Inputs
from dm3d_plugin.benchmark.measuring import attempt, peak_memory, summarise, time_calls
from dm3d_plugin.benchmark.models import load_subjects
from dm3d_plugin.benchmark.networks import Workload, training_step
from dm3d_plugin.data.batch import to_device
from dm3d_plugin.ops.scan import selective_scan_reference

CPU = torch.device("cpu")
TINY = dict(type="DM3D-v1m1", channels=12, depth=2, num_patches=8, patch_size=4, embed_channels=(4, 4, 4))


def voxels(batch, level=0):
    return len((batch["grid_coord"] >> level).unique(dim=0))


@pytest.mark.parametrize("kind", ["objects", "rooms"])
@pytest.mark.parametrize("points", [1, 10, 3000])
def test_inputs_repeat_and_give_each_point_a_voxel(kind, points):
    inputs = Inputs(kind, 0.1, features=6, classes=5)
    batch, again = (inputs.batch(points, 1, labelled=True) for _ in range(2))
    assert all(torch.equal(batch[key], again[key]) for key in batch)
    assert batch["feat"].shape == (points, 6)
    assert voxels(batch) == points and batch["grid_coord"].min() == 0
    assert "segment" not in inputs.batch(points, 2, labelled=False)


def test_the_scan_is_timed_on_equal_totals_in_short_and_long_sequences():
    assert {sizes[0] for sizes in cases.SCANS["cuda"] if sum(sizes) == 16384} >= {16, 128, 2048}


def test_rooms_are_surfaces():
    """Doubling the voxels leaves a quarter of a surface's, an eighth of a solid's, and all of scattered points'."""
    batch = Inputs("rooms", 0.02, 3, 1).batch(20_000, 1, labelled=False)
    assert all(3 < voxels(batch, level) / voxels(batch, level + 1) < 5 for level in range(3))


def test_counts_follow_their_formulas_on_each_back_end(device):
    pytest.importorskip("triton")
    batch = to_device(Inputs("objects", 0.02, 3, 1).batch(50, 1, labelled=False), device)
    counts = []
    for backend in ("torch", "triton"):
        with ops.use_backend(backend):
            counts.append(count_macs(build_model(TINY, enc_mode=True).to(device), batch))
    assert counts[0] == counts[1]
    assert counts[0]["scan"] == 2 * 3 * 9 * 24 * 16 * 3  # blocks, paths, tokens, channels, states
    assert counts[0]["sampling"] == 3 * 50 * 7
    assert counts[0]["neighbours"] == 3 * (8 * 50 + 2 * 9 * 9)


def test_layers_count_products_and_convolutions():
    batch = Inputs("rooms", 0.02, 4, 1).batch(100, 1, labelled=False)

    class Layers(nn.Module):
        def forward(self, batch):
            packing = ops.Packing.from_offset(batch["offset"])
            grid = ops.build_grids(batch["coord"], packing, 0.02, [0], batch["grid_coord"])[0]
            grid.nearest(4)
            x = ops.grid_conv(nn.Linear(4, 5)(batch["feat"]), torch.ones(27, 5, 6), grid.adjacent)
            return ops.sequence_conv([x], [ops.Filter(torch.ones(3, 6), torch.ones(6))], packing)

    layers = 100 * (4 * 5 + 27 * 5 * 6 + 6 * 3)
    assert count_macs(Layers(), batch) == dict(layers=layers, scan=0, sampling=0, neighbours=100 * 27 * 3)


def test_a_sparse_convolution_counts_its_occupied_pairs(device):
    spconv = pytest.importorskip("spconv.pytorch")
    cells = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 5, 5, 5]], dtype=torch.int32, device=device)
    x = spconv.SparseConvTensor(torch.randn(3, 16, device=device), cells, [8, 8, 8], 1)
    assert count_macs(spconv.SubMConv3d(16, 32, 3).to(device), x)["layers"] == (3 + 2) * 16 * 32


def test_peak_memory_is_of_what_the_block_holds_at_once(device):
    record, earlier = {}, torch.zeros(1 << 20, device=device)
    with peak_memory(device, record):
        for _ in range(3):
            (torch.zeros(1 << 16, device=device) + earlier[0]).sum()
    assert record["peak_bytes"] == pytest.approx(2 * 4 * (1 << 16), rel=0.01)


@pytest.mark.parametrize("queued", [False, True])
def test_no_budget_still_gives_three_readings(device, queued):
    assert len(time_calls(torch.ones(4, device=device).sum, device, 0, queued)) == 3


def test_quantiles_are_in_milliseconds():
    assert summarise(list(range(11))) == dict(p10=1000, median=5000, p90=9000, calls=11)


def test_running_out_of_memory_is_a_result():
    def exhaust():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")

    assert attempt(exhaust) == {"error": "out of memory"}


def test_the_training_step_learns_from_the_points_asked_for():
    (subject,) = load_subjects(["modelnet40_small"], ["model.backbone.depth=1"], CPU)
    call = training_step(Workload(subject, subject.inputs(), 80, 2, CPU))
    model, seen = call.func.model, []
    model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]["offset"].tolist()))
    before = model.backbone.class_token.detach().clone()
    assert call().isfinite()
    assert seen == [[80, 160]] and not torch.equal(before, model.backbone.class_token)


def test_mamba_ssm_gets_the_same_scan_in_its_own_layout(monkeypatch):
    def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
        assert delta_softplus and z is None and u.is_contiguous()
        rows = [x.mT.flatten(0, 1)[None] for x in (u, delta, torch.cat([B, C], 1))]
        return selective_scan_reference(*rows, A[None], D[None], delta_bias[None], data.packing)[0]

    name = "mamba_ssm.ops.selective_scan_interface"
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(selective_scan_fn=selective_scan_fn))
    data, outputs = cases.Data(ops.Packing.uniform(2, 5, CPU)), []
    for prepare in (cases._scan, cases.OTHER_SCANS["mamba-ssm"]):
        torch.manual_seed(0)
        outputs.append(torch.stack(list(prepare(data)[0]())))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_a_stand_in_for_a_compiled_package_is_labelled(monkeypatch):
    home, stand_in = ModuleType("peer"), ModuleType("torch_scatter", "Plain PyTorch.")
    home.torch_scatter = stand_in
    monkeypatch.setitem(sys.modules, "peer", home)
    monkeypatch.setitem(sys.modules, "torch_scatter", stand_in)
    monkeypatch.setattr(baselines.metadata, "distributions", list)
    backbone = type("Peer", (nn.Module,), {"__module__": "peer"})()
    assert baselines.substitutes(backbone) == ["a stand-in for torch_scatter: Plain PyTorch"]
    assert baselines.substitutes(build_model(TINY)) == []
    monkeypatch.setattr(baselines.metadata, "distributions", lambda: [SimpleNamespace(name="torch-scatter")])
    assert baselines.substitutes(backbone) == []
