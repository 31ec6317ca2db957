import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dm3d_plugin import build_model, ops
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import DeformableMambaBlock, Geometry
from dm3d_plugin.ops import backend as choice

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_missing_back_end_is_an_error_if_asked_for_and_one_warning_otherwise(monkeypatch):
    monkeypatch.setattr(choice, "triton_obstacle", lambda *_: "an unsupported card")
    monkeypatch.setenv("DM3D_BACKEND", "triton")
    with pytest.raises(InputError, match="cannot run .an unsupported card"):
        ops.describe_backend("cuda")
    monkeypatch.setenv("DM3D_BACKEND", "auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [ops.describe_backend("cuda") for _ in range(2)] == ["PyTorch operators"] * 2
    assert ["an unsupported card" in str(each.message) for each in caught] == [True]
    monkeypatch.setenv("DM3D_BACKEND", "cuda")
    with pytest.raises(InputError, match="choose one of auto, triton, torch"):
        ops.describe_backend("cpu")


def test_it_trains_without_triton_and_ignores_a_package_named_mamba_ssm():
    program = """
import sys, types
sys.modules["triton"] = None
import dm3d_plugin
assert "torch" not in sys.modules
import torch

def gradient():
    torch.manual_seed(0)
    model = dm3d_plugin.build_model(dict(type="DM3D-v1m1", channels=12, depth=1, num_patches=8, enc_mode=True))
    model({"coord": torch.rand(64, 3), "offset": torch.tensor([32, 64])}).square().sum().backward()
    return model.class_token.grad

absent = gradient()
stub = sys.modules["mamba_ssm"] = types.ModuleType("mamba_ssm")
before = dict(vars(stub))
print(torch.equal(gradient(), absent), vars(stub) == before, "pointcept" in sys.modules)
"""
    assert run_python("-c", program).split() == ["True", "True", "False"]


def test_every_kernel_compiles_for_every_card_from_turing_on():
    triton = pytest.importorskip("triton")
    architectures = ["75", "80", "86", "90"] + ["120"] * (tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3))
    lines = [line.split() for line in run_python(ROOT / "tests/ops/compile_kernels.py", *architectures).splitlines()]
    kernels = {f"dm3d_plugin.ops.kernels.{path.stem}" for path in (ROOT / "dm3d_plugin/ops/kernels").glob("[a-z]*.py")}
    for architecture in architectures:
        compiled = {module for target, module, _, size in lines if target == f"sm_{architecture}" and int(size)}
        assert {name.rpartition(".")[2] for name in kernels - compiled} == {"launch", "scan"}  # they only launch


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_kernels_are_proper_custom_operators(backend, device):
    """A block compiles as one graph, through the operators' shape functions, and gives what it gives eagerly."""
    geometry = Geometry.search(torch.rand(7, 3, device=device), ops.Packing.from_sizes([4, 3], device), radius=0.5)
    block, x = DeformableMambaBlock(6, states=2).to(device).eval(), torch.randn(7, 6, device=device, requires_grad=True)
    results = []
    for call in block, torch.compile(block, backend="aot_eager", fullgraph=True):
        y = call(x, geometry)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *block.parameters()])])
    torch.compiler.reset()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


class FirstCalls(TorchDispatchMode):
    """Keeps the arguments of the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "dm3d":
            self.calls.setdefault(operator, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_every_operator_passes_opcheck(backend, device):
    sizes = dict(channels=6, depth=1, num_patches=4, patch_size=2, embed_channels=(4, 4, 4), block=dict(states=2))
    model = build_model(dict(type="DM3D-v1m1", enc_mode=True, **sizes)).to(device)
    coord = torch.rand(9, 3, device=device)
    with FirstCalls() as seen:
        model({"coord": coord, "offset": torch.tensor([4, 9])}).sum().backward()
        table = ops.Neighbours.of(torch.arange(9, device=device)[:, None], ops.Packing.uniform(1, 9, device))
        ops.neighbour_max(coord.clone().requires_grad_(), table).sum().backward()
        ops.gather(coord.clone().requires_grad_(), table).sum().backward()
        ops.weighted_gather(coord, table, coord[:, :1].clone().requires_grad_()).sum().backward()
        ops.grid_conv(coord, coord.new_ones(27, 3, 3), torch.zeros(9, 27, dtype=torch.int32, device=device))
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "dm3d_plugin/ops/kernels").glob("*.py"))
    assert {operator.name() for operator in seen.calls} == set(re.findall(r"dm3d::\w+", sources))
    for operator, arguments in seen.calls.items():
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_launch_uses_the_tensors_device():
    coord = torch.rand(50, 3)
    chosen = [ops.farthest_points(coord.to(d), ops.Packing.uniform(1, 50, d), 9).cpu() for d in ("cuda:1", "cpu")]
    assert torch.equal(*chosen)
