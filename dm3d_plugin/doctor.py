"""What `dm3d doctor` finds out about an installation."""

import copy
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import __version__, ops
from .benchmark.models import load_subjects
from .benchmark.networks import Workload, training_step, usual_size
from .data.file_cache import cache_root
from .models import build_model
from .ops.backend import requested_backend, triton_obstacle

OK, MISSING, BROKEN = "ok", "missing", "broken"
TOLERANCE = 1e-3  # of float32 against float64, as a share of the largest value
STEPS = {"cuda": 8, "cpu": 2}
SMALL_BACKBONE = {
    "type": "DM3D-v1m1", "channels": 12, "depth": 1, "num_patches": 8, "patch_size": 4, "embed_channels": (8, 8, 8),
    "radius": 0.5, "decoder": {"levels": (12,), "up_ratio": 1, "edge_channels": 8},
}  # fmt: skip


class Finding(NamedTuple):
    state: str
    text: str
    advice: str = ""
    subject: str = ""


def examine(device: torch.device, config: str | None = None) -> Iterator[Finding]:
    """A check that fails in any way is a finding too, and the rest go on. With `config`, only its training is tried."""
    checks: dict[str, Callable[[], Finding]] = {
        "Versions": _versions,
        "Device": lambda: _device(device),
        "Kernels": lambda: _kernels(device),
        "Check": lambda: _agreement(device),
        "Training": lambda: _training(device, "demo"),
        "Pointcept": _pointcept,
        "Cache": _cache,
        "Export": _export,
    }
    for subject, check in ({"Training": lambda: _training(device, config)} if config else checks).items():
        try:
            finding = check()
        except Exception as error:
            finding = Finding(BROKEN, f"{type(error).__name__}: {error}")
        yield finding._replace(subject=subject)


def _versions() -> Finding:
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba"))
    return Finding(
        OK, f"dm3d-plugin {__version__}, Python {platform.python_version()}, torch {torch.__version__}, {packages}"
    )


def _device(device: torch.device) -> Finding:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        size = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        return Finding(OK, f"{card.name} ({size}); {torch.cuda.device_count()} GPU(s) in all")
    text = f"the CPU, with {torch.get_num_threads()} thread(s)"
    if torch.cuda.is_available():
        return Finding(OK, text)
    remedy = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
    return Finding(MISSING, f"{text}; no GPU", f"The demo and the small configs run here. For a GPU, {remedy}.")


def _kernels(device: torch.device) -> Finding:
    choice = f"DM3D_BACKEND={requested_backend()}"
    if device.type == "cuda" and requested_backend() != "torch" and (obstacle := triton_obstacle(device)):
        advice = "Triton comes with torch's CUDA builds for Linux. It needs a C compiler and Python's headers."
        return Finding(BROKEN, f"the Triton kernels cannot run ({obstacle})", advice)
    return Finding(OK, f"{ops.describe_backend(device)} ({choice})")


def _agreement(device: torch.device) -> Finding:
    """A small model's outputs and gradients on the kernels in use, against the plain definitions in float64."""

    def results(model: nn.Module, coord: Tensor) -> Iterator[Tensor]:
        features = model({"coord": coord, "offset": torch.tensor([24, 40], device=coord.device)})
        yield features.detach()
        gradients = torch.autograd.grad(features.square().sum(), list(model.parameters()))
        yield torch.cat([each.flatten() for each in gradients])

    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the slow path, which has its own finding
        torch.manual_seed(0)
        model, coord = build_model(SMALL_BACKBONE).eval(), torch.rand(40, 3)
        with ops.use_backend("torch"):
            exact = list(results(copy.deepcopy(model).double(), coord.double()))
        pairs = zip(results(model.to(device), coord.to(device)), exact, strict=True)
        errors = [(ours.cpu() - wanted).abs().max() / wanted.abs().max() for ours, wanted in pairs]
    error = float(torch.stack(errors).max())
    text = f"a small model's outputs and gradients differ from the reference's by {error:.0e}"
    if error < TOLERANCE:
        return Finding(OK, text)
    return Finding(BROKEN, text, "That is too much. Set DM3D_BACKEND=torch, and report this output.")


def _training(device: torch.device, config: str) -> Finding:
    """Real steps of a config on synthetic clouds, in the precision and on the path that a long run would take."""
    (subject,) = load_subjects([config], (), device)
    if subject.obstacle:
        return Finding(MISSING, subject.obstacle)
    inputs = subject.inputs()
    points, batch_size = usual_size(subject, inputs, device)
    call = training_step(Workload(subject, inputs, points, batch_size if device.type == "cuda" else 2, device))
    losses = torch.stack([call() for _ in range(STEPS[device.type])])
    step: Any = call.func
    verdicts = step.fast_path.verdicts
    text = f"{len(losses)} steps of {config} in {str(step.dtype).removeprefix('torch.')}"
    text += "".join(f"; {layer}: {verdict}" for layer, verdict in verdicts.items())
    if not losses[-1].isfinite():
        return Finding(BROKEN, f"{text}; the loss is {float(losses[-1])}", "Please report this output.")
    if any(map(verdicts.rules_out, verdicts)):
        return Finding(BROKEN, text, "Training stays correct, but takes a slower path. Please report this output.")
    return Finding(OK, text)


def _pointcept() -> Finding:
    try:
        from .host import POINTCEPT_ROOT
    except ModuleNotFoundError as error:
        advice = (
            "The standalone engine runs without it. For several GPUs or the full scene configs,\n"
            "clone github.com/Pointcept/Pointcept, and install the extra `host`."
        )
        return Finding(MISSING, str(error), advice)
    note = "" if torch.cuda.is_available() else "It needs CUDA, so training takes the standalone engine."
    return Finding(OK, f"{_release(POINTCEPT_ROOT)} in {POINTCEPT_ROOT}", note)


def _release(root: Path) -> str:
    """Pointcept states no version, so git is asked."""
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--tags", "--always"]
        if name := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return name if name.startswith("v") else f"v1.7.0 or later (commit {name})"
    return "v1.7.0 or later"


def _cache() -> Finding:
    root = cache_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Finding(BROKEN, f"{root} cannot be written ({error.strerror})", "Name another folder with DM3D_CACHE.")
    return Finding(OK, f"{root}, with {shutil.disk_usage(root).free / 2**30:.1f} GiB free")


def _export() -> Finding:
    if absent := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        return Finding(MISSING, ", ".join(absent), "For ONNX files, install the extra `export`.")
    return Finding(OK, f"onnxruntime {version('onnxruntime')}")
