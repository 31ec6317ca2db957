"""Muon (Jordan et al. 2024) for the hidden matrices, and AdamW for the other parameters, as one optimiser."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
NARROWEST_MATRIX = 24  # Narrower ones read coordinates, or give a few values.
ADAMW_RMS = 0.2  # Updates are scaled to AdamW's usual size, so that one learning rate serves both (Liu et al. 2025).


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """`matrices` [n, rows, columns], with rows <= columns, with their singular values moved toward 1."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8:  # Many CPUs only emulate bfloat16.
        x = x.bfloat16()
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(Optimizer):
    """A group's matrices get orthogonalised Nesterov momentum, unless it has `muon=False`. The rest get AdamW.

    `momentum` and `iterations` are Muon's, and `betas` and `eps` AdamW's. A step never waits for the device, and `lr`
    may be a tensor, so it can be captured in a CUDA graph.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 4e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.95,
        iterations: int = 5,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
    ) -> None:
        if min(lr, weight_decay, eps) < 0 or iterations < 1 or not all(0 <= each < 1 for each in (momentum, *betas)):
            raise ValueError("lr, weight_decay and eps cannot be negative; momentum and betas lie in [0, 1)")
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "iterations": iterations}
        super().__init__(params, settings | {"betas": tuple(betas), "eps": eps, "muon": True, "fused": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices: list[Tensor] = []
            others: list[Tensor] = []
            for parameter in group["params"]:
                if parameter.grad is not None:
                    is_hidden = group["muon"] and parameter.ndim == 2 and min(parameter.shape) >= NARROWEST_MATRIX
                    (matrices if is_hidden else others).append(parameter)
            if matrices:
                self._muon(matrices, group)
            if others:
                self._adamw(others, group)

    def _state(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(() if key == "step" else parameter.shape)
        return [self.state[parameter][key] for parameter in parameters]

    def _muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        gradients: Any = [parameter.grad for parameter in parameters]
        averages = self._state(parameters, "momentum_buffer")
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, averages, group["momentum"])
        by_shape = defaultdict(list)  # Matrices of one shape share their products.
        for parameter, direction in zip(parameters, directions, strict=True):
            by_shape[parameter.shape].append((parameter, direction))
        stepped: list[Tensor] = []
        updates: list[Tensor] = []
        for (rows, columns), pairs in by_shape.items():
            stacked = torch.stack([direction for _, direction in pairs])
            wide = orthogonalize(stacked.mT if rows > columns else stacked, group["iterations"])
            stacked.copy_(wide.mT if rows > columns else wide)
            stepped += [parameter for parameter, _ in pairs]
            updates += stacked.mul_(group["lr"] * (ADAMW_RMS * max(rows, columns) ** 0.5)).unbind()
        torch._foreach_mul_(stepped, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(stepped, updates)

    def _adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        gradients: Any = [parameter.grad for parameter in parameters]
        averages, squares, steps = (self._state(parameters, key) for key in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, gradients, averages, squares, [], steps, fused=True, **settings)
