"""A running average of the weights, which evaluation and the weights file use in their place."""

import torch
from torch import Tensor, nn


class WeightAverage:
    """Averages over about the last `fraction` of the updates so far, so one setting suits runs of any length.

    BatchNorm's statistics are averaged too. `swap` exchanges the average with the model's own weights, in place.
    """

    def __init__(self, model: nn.Module, fraction: float) -> None:
        self.fraction = fraction
        self.weights = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
        self.others = {name: each.clone() for name, each in self.weights.items()}  # whichever the model does not hold
        self.updates, self.is_in_model = 0, False

    def update(self) -> None:
        rate = 1 / (1 + self.fraction * self.updates)
        torch._foreach_lerp_(list(self.others.values()), list(self.weights.values()), rate)
        self.updates += 1

    def swap(self) -> None:
        for name, weight in self.weights.items():
            held = weight.clone()
            weight.copy_(self.others[name])
            self.others[name] = held
        self.is_in_model = not self.is_in_model

    def state_dict(self) -> dict[str, object]:
        return {"others": self.others, "updates": self.updates, "is_in_model": self.is_in_model}

    def load_state_dict(self, state: dict) -> None:
        others: dict[str, Tensor] = state["others"]
        self.others = {name: others[name].to(weight.device) for name, weight in self.weights.items()}
        self.updates, self.is_in_model = state["updates"], state["is_in_model"]
