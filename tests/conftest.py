import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

# Without a GPU the kernels run in Triton's interpreter, which must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def speed_up_the_interpreter(monkeypatch):
    """Most of its time goes on patching triton.language again at each call of a helper, and on overflow checks that
    it then ignores.
    """
    from triton.runtime import interpreter

    def call(self, *arguments, **keywords):
        return self.rewrite()(*arguments, **keywords)

    def patch_both_namespaces(function, patch=interpreter._patch_lang):
        return patch(SimpleNamespace(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_both_namespaces)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def keep_masks_boolean(monkeypatch):
    """Triton 3.9's interpreter broadcasts a comparison of two scalars in their type, and then refuses it as a mask."""
    from triton.runtime import interpreter

    def splat(self, result_type, scalar, splat=interpreter.InterpreterBuilder.create_splat):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(self, result_type, scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    """Runs a test on each back end, with fresh memory full of NaN, so that elements a kernel skips are seen."""
    from dm3d_plugin.ops import use_backend

    if request.param == "triton":
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") == "1":
            speed_up_the_interpreter(monkeypatch)
            keep_masks_boolean(monkeypatch)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with use_backend(request.param):
        yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def assert_near():
    """The largest error, as a share of the largest expected value, must be below the tolerance."""

    def check(actual, expected, tolerance, name=""):
        actual, expected = (torch.as_tensor(each).detach().cpu().double() for each in (actual, expected))
        assert actual.shape == expected.shape, name
        error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
        assert error < tolerance, f"{name}: relative error {error:.2e}"

    return check
