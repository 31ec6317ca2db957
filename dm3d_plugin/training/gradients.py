"""Gradients that stay in one place, where graphs find them and one collective averages them over the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class FlatGradients:
    """The gradients of all `parameters`, side by side in `flat`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # Those with odd sizes go last, so that the rest stay aligned for the optimiser's vector loads.
        self.parameters = sorted(parameters, key=lambda each: each.numel() % 4 > 0)
        sizes = [each.numel() for each in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        self.views = [part.view_as(each) for part, each in zip(self.flat.split(sizes), self.parameters, strict=True)]
        self.is_used = [False] * len(sizes)

    def add(self, loss: Tensor) -> None:
        """As `loss.backward()` would, but in a few launches rather than one for each parameter."""
        found = iter(torch.autograd.grad(loss, [p for p in self.parameters if p.requires_grad], allow_unused=True))
        gradients = [next(found) if each.requires_grad else None for each in self.parameters]
        self.is_used = [used or each is not None for used, each in zip(self.is_used, gradients, strict=True)]
        pairs = zip(gradients, self.views, strict=True)
        self.flat += torch.cat([(torch.zeros_like(view) if each is None else each).flatten() for each, view in pairs])

    def attach(self) -> None:
        """Show them to the optimiser. As without graphs, a parameter that is frozen or unused has none."""
        for parameter, view, is_used in zip(self.parameters, self.views, self.is_used, strict=True):
            wanted = view if is_used and parameter.requires_grad else None
            if parameter.grad is not wanted:
                parameter.grad = wanted

    def average_over_ranks(self) -> None:
        dist.all_reduce(self.flat.div_(dist.get_world_size()))


class Replica(nn.Module):
    """Stands where DistributedDataParallel would, whose hooks no graph can hold. The step averages its gradients."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        for parameter in module.parameters():
            dist.broadcast(parameter.data, src=0)

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)
