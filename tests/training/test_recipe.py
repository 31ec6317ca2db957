"""Muon, weight averaging and class-balanced sampling."""

from collections import Counter

import pytest
import torch
from torch import nn

from dm3d_plugin.data.dataset import BalancedSampler
from dm3d_plugin.errors import InputError
from dm3d_plugin.training.averaging import WeightAverage
from dm3d_plugin.training.muon import Muon


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
def test_muon_follows_torchs_own_muon_and_adamw(assert_near):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(24, 40), (40, 24), (24, 40), (3, 40), (7,)]]
    ours, theirs = ([each.clone().requires_grad_() for each in start] for _ in range(2))
    optimizers = [
        Muon(ours, lr=0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], lr=0.01, weight_decay=0.1, betas=(0.9, 0.98)),
    ]
    for _ in range(3):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for origin, first, second in zip(start, ours, theirs, strict=True):
        assert_near(first - origin, second - origin, 3e-2)  # torch's iterates in bfloat16


def test_the_average_covers_the_last_fraction_and_swaps_back_exactly():
    model = nn.Linear(1, 1, bias=False).requires_grad_(False)
    average = WeightAverage(model, fraction=0.1)
    for step in range(1001):
        model.weight.fill_(step)
        average.update()
    average.swap()
    assert model.weight.item() == pytest.approx(1000 * (1 - 0.1 / 1.1), rel=1e-3)
    average.swap()
    assert model.weight.item() == 1000


def test_balanced_sampling_shares_one_draw_among_the_ranks():
    dataset = [{"category": torch.tensor([int(index >= 90)])} for index in range(100)]
    samplers = [BalancedSampler(dataset, 2, rank, seed=3, balance=0.5) for rank in (0, 1)]
    drawn = Counter(index for sampler in samplers for index in sampler)
    assert sum(drawn.values()) == 100
    assert {drawn[index] for index in range(90)} == {0, 1} and {drawn[index] for index in range(90, 100)} == {2, 3}
    first = list(samplers[0])
    assert list(samplers[0]) == first
    samplers[0].set_epoch(1)
    assert list(samplers[0]) != first
    with pytest.raises(InputError, match="class_balance"):
        BalancedSampler([{"segment": 0}], 1, 0, 0, 0.5)
