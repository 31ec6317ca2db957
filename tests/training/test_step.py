import pytest
import torch
from torch import nn

from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.errors import InputError
from dm3d_plugin.training.optimization import WarmupCosine, build_optimizer, build_scheduler
from dm3d_plugin.training.step import TrainingStep


class Regression(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1)

    def forward(self, batch):
        return {"loss": (super().forward(batch["coord"]) - 5).square().mean()}


def weights_after(chunks, **options):
    """One epoch of plain gradient descent at rate 1."""
    plain = {"optimizer": dict(type="SGD", lr=1.0), "scheduler.warmup_epochs": 0, "scheduler.final_lr": 1.0}
    config = load_config("demo", {**plain, "augment": [], **options})
    model = Regression()
    optimizer = build_optimizer(config, model)
    step = TrainingStep(model, optimizer, build_scheduler(config, optimizer, len(chunks)), config, len(chunks))
    for index, coord in enumerate(chunks):
        step({"coord": coord, "offset": torch.tensor([len(coord)])}, index)
    return nn.utils.parameters_to_vector(model.parameters())


def test_accumulation_equals_larger_batches_even_with_a_short_last_group():
    coord = torch.randn(12, 3)
    accumulated = weights_after(coord.split(4), gradient_accumulation_steps=2)
    torch.testing.assert_close(accumulated, weights_after(coord.split(8)))


def test_clipping_bounds_the_update():
    start = nn.utils.parameters_to_vector(Regression().parameters())
    assert (weights_after([torch.randn(4, 3)], clip_grad=0.5) - start).norm().item() == pytest.approx(0.5, rel=1e-4)


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = WarmupCosine(optimizer, total_steps=100, epochs=10, warmup_epochs=2, start_lr=0.2, final_lr=0.1)
    rates = []
    for _ in range(101):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rates[step] for step in (0, 10, 20, 60, 100)] == pytest.approx([0.2, 0.6, 1.0, 0.55, 0.1])
    assert WarmupCosine(optimizer, total_steps=100, epochs=5, warmup_epochs=10).warmup_steps == 10


def test_biases_take_no_weight_decay_and_param_dicts_scale_rates():
    model = Regression()
    config = load_config("modelnet40", {"param_dicts": [dict(keyword="bias", lr_scale=0.1)]})
    groups = build_optimizer(config, model).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(5e-4, 0.05), (5e-4 * 0.1, 0)]
    assert groups[1]["params"][0] is model.bias
    with pytest.raises(InputError, match="matches no parameter"):
        build_optimizer(load_config("modelnet40", {"param_dicts": [dict(keyword="typo", lr=1)]}), model)
