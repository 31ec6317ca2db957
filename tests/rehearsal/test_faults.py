"""A planted fault must change the rehearsed weights if nothing checks, and be outlived if something does."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import dm3d_plugin
from dm3d_plugin import ops
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import fast_path, graphs, state_space
from dm3d_plugin.models.fast_path import COMPILER, GRAPH, KERNELS
from dm3d_plugin.ops import backend
from dm3d_plugin.training import step as step_module
from dm3d_plugin.training.progress import Progress
from dm3d_plugin.training.step import UPDATE_GRAPH, TrainingStep
from tests.rehearsal.emulation import emulated_card
from tests.rehearsal.steps import assert_same, batch_of, build_step, outcomes, train

COMPILE = torch.compile
ALL_PASSED = dict.fromkeys([KERNELS, COMPILER, GRAPH, UPDATE_GRAPH], "passed")


@pytest.fixture
def card():
    with emulated_card(checks_kernels=True) as patch:
        yield patch


@pytest.fixture(scope="module")
def plain():
    with emulated_card():
        return train(build_step({"cuda_graphs": False}))


def with_gradient_times(factor, x):
    return x.detach() + factor * (x - x.detach())


def freeze_the_rate(patch):
    patch.setattr(TrainingStep, "_rates_on_device", nullcontext)


def read_a_value(patch):
    def reading(*arguments, scan=state_space.projected_scan):
        float(arguments[0].detach().sum())
        return scan(*arguments)

    patch.setattr(state_space, "projected_scan", reading)


def freeze_the_input(patch):
    patch.setattr(
        graphs._Recording, "replay", lambda self, _, replay=graphs._Recording.replay: replay(self, self.inputs)
    )


def compile_a_wrong_gradient(patch, factor=1.5):
    def compile(method, **_):
        is_block = isinstance(method.__self__, dm3d_plugin.models.DeformableMambaBlock)
        return (lambda *arguments: with_gradient_times(factor, method(*arguments))) if is_block else method

    patch.setattr(torch, "compile", compile)


def break_the_compiler(patch):
    patch.setattr(torch, "compile", lambda method, **_: lambda *_: 1 / 0)


def break_a_kernel(patch):
    def wrong(*arguments, scan=state_space.projected_scan):
        is_kernel = backend.requested_backend() != "torch" and not backend._rejections
        return with_gradient_times(1.5, scan(*arguments)) if is_kernel else scan(*arguments)

    patch.setattr(state_space, "projected_scan", wrong)


FAULTS = [
    (freeze_the_rate, UPDATE_GRAPH, "the change of the weights"),
    (read_a_value, GRAPH, "synchronizing"),
    (freeze_the_input, GRAPH, "is off by"),
    (compile_a_wrong_gradient, COMPILER, "the gradient of"),
    (partial(compile_a_wrong_gradient, factor=torch.nan), COMPILER, "is off by inf"),
    (break_the_compiler, COMPILER, "ZeroDivisionError"),
    (break_a_kernel, KERNELS, "the gradient of"),
]


def test_the_checks_pass_and_change_no_weight_statistic_or_random_number(card, plain):
    step = build_step({"compile": True})
    assert_same(train(step), plain)
    assert outcomes(step) == ALL_PASSED and step.fast_path.graphs.recordings and step.update_graphs.recordings


@pytest.mark.parametrize("plant, layer, cause", FAULTS)
def test_a_fault_is_named_and_the_run_ends_as_a_plain_one(plain, plant, layer, cause):
    with emulated_card(checks_kernels=layer == KERNELS) as patch:
        plant(patch)
        step = build_step({"compile": True})
        assert_same(train(step), plain)
    assert [name for name, outcome in outcomes(step).items() if outcome != "passed"] == [layer]
    assert cause in step.report()["self_check"][layer]


@pytest.mark.parametrize("plant", [freeze_the_rate, freeze_the_input, compile_a_wrong_gradient])
def test_the_rehearsal_sees_a_fault_that_no_check_does(plain, plant):
    with emulated_card() as patch:
        plant(patch)
        for module in graphs, fast_path:
            patch.setattr(module, "compare", lambda *_: 0.0)
        with pytest.raises(AssertionError, match="not close"):
            assert_same(train(build_step({"compile": True})), plain)


def test_a_wait_that_the_warm_up_misses_fails_the_capture(plain):
    with emulated_card() as patch:
        read_a_value(patch)
        patch.setattr(graphs, "waiting_for_device", lambda allowed: nullcontext())
        assert_same(train(step := build_step()), plain)
    assert outcomes(step)[GRAPH] == "failed"


def raise_the_decay(step, index):
    for group in step.optimizer.param_groups:
        group["weight_decay"] = 10.0 * (index // 3)


def freeze_the_head(step, index):
    step.module.head.requires_grad_(index < 3).train(index < 3)


def forget_the_moments(step, index):
    if index == 3:
        step.optimizer.state.clear()
        step.optimizer.zero_grad()


@pytest.mark.parametrize("hook", [raise_the_decay, freeze_the_head, forget_the_moments])
def test_replays_follow_a_hook(hook, plain):
    with emulated_card():
        expected = train(build_step({"cuda_graphs": False}), hook)
        assert_same(train(step := build_step(), hook), expected)
    assert step.update_graphs.recordings and not torch.equal(expected["head.4.weight"], plain["head.4.weight"])


def test_a_step_frees_its_graphs_without_the_collector():
    with emulated_card():
        train(step := build_step())
        graph = weakref.ref(next(iter(step.fast_path.graphs.recordings.values())).graph)
        gc.disable()
        try:
            del step
            assert graph() is None
        finally:
            gc.enable()


def test_accelerate_checks_itself_and_takes_strided_input_in_any_mode(card):
    model = build_step().module.eval()
    # One layer goes through the real tracer, which compiles again when a layout changes.
    card.setattr(
        torch, "compile", lambda f, **_: COMPILE(f, backend="eager", dynamic=False) if f.__name__ == "tokenize" else f
    )
    fast = dm3d_plugin.accelerate(model, compile=True)
    for seed in range(4):
        with torch.inference_mode(seed < 3):
            batch = {"coord": torch.rand(64, 6)[:, :3], "offset": torch.tensor([32, 64])}
            logits = fast(batch)["cls_logits"]
        with torch.no_grad():
            torch.testing.assert_close(logits, model(batch)["cls_logits"])
    assert outcomes(fast) == dict.fromkeys([KERNELS, COMPILER, GRAPH], "passed")
    torch.compiler.reset()

    card.setattr(torch, "compile", lambda f, **_: (lambda x: -f(x)) if f.__name__ == "pool" else f)
    fast = dm3d_plugin.accelerate(model, compile=True)
    assert torch.equal(fast(batch)["cls_logits"], logits) and outcomes(fast)[COMPILER] == "failed"


@pytest.mark.parametrize("capability, expected", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_bfloat16_is_taken_only_where_the_card_has_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert fast_path.mixed_precision(torch.bfloat16, torch.device("cuda")) == expected


def test_the_probe_tries_bfloat16(monkeypatch):
    monkeypatch.setattr(
        backend, "triton_obstacle", lambda device, dtype: "no bf16" if dtype == torch.bfloat16 else None
    )
    with ops.use_backend("triton"):
        assert backend.use_kernels(torch.ones(1, dtype=torch.float16))
        with pytest.raises(InputError, match="no bf16"):
            backend.use_kernels(torch.ones(1, dtype=torch.bfloat16))


def test_float16_skips_a_step_that_overflows_and_stops_if_that_persists(monkeypatch):
    monkeypatch.setattr(step_module, "training_dtype", lambda *_: torch.float16)
    step = build_step()
    before = {name: value.clone() for name, value in step.module.state_dict().items() if value.is_floating_point()}
    with step.module.backbone.register_forward_hook(lambda module, inputs, output: output * torch.inf):
        overflowed = step(batch_of(0), 0)
    assert_same({name: step.module.state_dict()[name] for name in before}, before)
    progress = Progress(1, 100, 1, lambda *_: None, step.skips)
    progress.start_epoch(1)
    for loss in [overflowed] * step.skips + [step(batch_of(1), 1)] + [overflowed] * step.skips:
        progress.add_step(loss, batch_of(0), 0.0)
    with pytest.raises(InputError, match="step 42"):
        progress.add_step(overflowed, batch_of(0), 0.0)
