"""The compiled and captured step against the plain one."""

import pytest
import torch

import dm3d_plugin
from dm3d_plugin import ops
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.training.optimization import build_optimizer, build_scheduler
from dm3d_plugin.training.step import TrainingStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS = 24


def batch_of(clouds, seed):
    generator = torch.Generator().manual_seed(seed)
    category = torch.arange(clouds) % 4
    coord = torch.rand(clouds, 256, 3, generator=generator) * (
        1 + category[:, None, None] * torch.tensor([0.3, 0, -0.2])
    )
    labels = {"category": category, "cls_token": 0 * category, "segment": (coord[..., 1] > 0.5).long().flatten()}
    return {"coord": coord.flatten(0, 1), "offset": torch.arange(1, clouds + 1) * 256, **labels}


def build_step(name="modelnet40_small", **options):
    without_chance = {"model.backbone.drop_path": 0.0, "model.head.dropout": 0.0, "augment": [], "enable_amp": False}
    config = load_config(name, {"epoch": 2, "optimizer.lr": 5e-4})
    for key, value in (without_chance | options).items():
        *parents, last = key.split(".")
        node = config
        for parent in parents:
            node = node[parent]
        node[last] = value
    torch.manual_seed(0)
    model = dm3d_plugin.build_model(config.model.to_dict()).cuda()
    optimizer = build_optimizer(config, model)
    return TrainingStep(model, optimizer, build_scheduler(config, optimizer, STEPS // 2), config, STEPS // 2)


def train(step):
    """Two epochs, each with a smaller last batch and an evaluation."""
    losses = []
    for number in range(STEPS):
        index = number % (STEPS // 2)
        losses.append(step(batch_of(6 if index == STEPS // 2 - 1 else 16, number), index))
        if index == STEPS // 2 - 1:
            with torch.no_grad():
                losses.append(step.model.eval()({k: v.cuda() for k, v in batch_of(5, 99).items()})["loss"])
            step.model.train()
    return torch.stack(losses).cpu()


@pytest.mark.parametrize(
    "options", [{}, {"gradient_accumulation_steps": 2}, {"enable_amp": True, "amp_dtype": "float16"}]
)
def test_replaying_graphs_changes_nothing(options):
    captured = build_step(cuda_graphs=True, compile=False, **options)
    torch.testing.assert_close(
        train(captured), train(build_step(cuda_graphs=False, compile=False, **options)), rtol=2e-2, atol=0
    )
    assert captured.fast_path.graphs.recordings
    assert all(isinstance(group["lr"], float) for group in captured.optimizer.state_dict()["param_groups"])


@pytest.mark.parametrize("name", ["modelnet40_small", "shapenetpart_plus_small"])
def test_the_fast_path_follows_the_reference_paths_loss_curve(name):
    fast = train(step := build_step(name, cuda_graphs=True, compile=True, enable_amp=True))
    assert not any(map(step.fast_path.verdicts.rules_out, step.fast_path.verdicts)), step.fast_path.verdicts
    with ops.use_backend("torch"):
        reference = train(build_step(name))
    assert reference[-2] < 0.8 * reference[0]
    torch.testing.assert_close(fast, reference, rtol=5e-2, atol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_training_repeats_bit_for_bit_in_deterministic_mode(compile, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        steps = [build_step(compile=compile, enable_amp=True) for _ in range(2)]
        assert torch.equal(*(train(step) for step in steps))
        assert all(map(torch.equal, steps[0].parameters, steps[1].parameters))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_replayed_step_never_waits_for_the_device():
    step, batch = build_step(compile=False), {key: value.pin_memory() for key, value in batch_of(16, 0).items()}
    first = [step(batch, 0) for _ in range(5)][0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        last = [step(batch, 0) for _ in range(5)][-1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last < first


@pytest.mark.parametrize("only_in_capture", [False, True])
def test_training_goes_on_after_a_wait_for_the_device_spoils_the_graph(only_in_capture):
    def read_a_value(module, inputs, output):
        if torch.cuda.is_current_stream_capturing() or not only_in_capture:
            output.sum().item()

    step = build_step(compile=False, **{"model.head.dropout": 1e-9})  # It draws random numbers.
    step.model.head.register_forward_hook(read_a_value)
    torch.testing.assert_close(train(step), train(build_step(cuda_graphs=False, compile=False)), rtol=2e-2, atol=0)
    assert step.fast_path.verdicts.has_failed("CUDA graph")
    torch.cuda.empty_cache()
    train(later := build_step(compile=False))
    assert later.fast_path.graphs.recordings


def test_compiled_curve_order_keeps_points_in_their_cells():
    coord = (torch.randint(-100, 100, (4096, 3), generator=torch.Generator().manual_seed(0)) / 100).float()
    expected = ops.curve_order(coord, ops.Packing.uniform(1, 4096, "cpu"), 0.02)
    for order in ops.curve_order, torch.compile(ops.curve_order, fullgraph=True):
        assert torch.equal(order(coord.cuda(), ops.Packing.uniform(1, 4096, "cuda"), 0.02).cpu(), expected)


def test_compiled_inference_takes_strided_input_in_and_out_of_inference_mode(assert_near):
    model = build_step(**{"model.backbone.depth": 1}).model.eval()
    fast = dm3d_plugin.accelerate(model, compile=True)
    for seed in range(7):
        batch = {key: batch_of(4, seed)[key].cuda() for key in ("coord", "offset")}
        with torch.inference_mode(seed < 5):
            logits = fast({**batch, "coord": batch["coord"].repeat(1, 2)[:, :3]})["cls_logits"]
        assert_near(logits, model(batch)["cls_logits"], 3e-2)
    assert fast.fast_path.graphs.recordings and fast.fast_path.compiled_for, fast.fast_path.verdicts


def test_accelerated_inference_gives_the_models_logits(assert_near):
    model = build_step().model.eval()
    fast = dm3d_plugin.accelerate(model)
    for seed in range(6):
        batch = {key: value.cuda() for key, value in batch_of(4, seed).items()}
        assert_near(fast(batch)["cls_logits"], model(batch)["cls_logits"], 3e-2)
    assert fast.fast_path.graphs.recordings
