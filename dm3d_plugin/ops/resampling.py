"""Reading the features of neighbours: one by one, or as a weighted sum."""

from typing import Any

import torch
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops
from .neighbours import Neighbours
from .substitution import substitutable


def gather(source: Tensor, neighbours: Neighbours) -> Tensor:
    """[T, k, C] the rows of `source` [S, C] that each row reads."""
    if neighbours.edges is not None and neighbours.use_kernels(source):
        return _Gather.apply(source, neighbours.index, neighbours.edges, neighbours.bounds)
    return gather_reference(source, neighbours.index)


def gather_reference(source: Tensor, index: Tensor) -> Tensor:
    return source.index_select(0, index.flatten()).unflatten(0, index.shape)


class _Gather(torch.autograd.Function):
    """The forward pass stays in PyTorch, where the compiler fuses it into its readers."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, edges: Tensor, bounds: Tensor) -> Tensor:
        ctx.save_for_backward(edges, bounds)
        return source[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        edges, bounds = ctx.saved_tensors
        return torch.ops.dm3d.collect(gradient.flatten(0, 1), None, None, edges, bounds), None, None, None


@substitutable
def weighted_gather(source: Tensor, neighbours: Neighbours, weight: Tensor) -> Tensor:
    """[T, C] the sum of the rows of `source` [S, C] that each row reads, under its `weight` [T, k]."""
    if weight.shape != neighbours.index.shape:
        raise ValueError(f"weight is {tuple(weight.shape)}, but the neighbours are {tuple(neighbours.index.shape)}")
    if neighbours.use_kernels(source):
        return torch.ops.dm3d.weighted_gather(
            source, weight.float(), neighbours.index, neighbours.edges, neighbours.bounds
        )
    if use_cpu_loops(wide := at_least_float32(source)):
        from .cpu.resampling import WeightedGather

        return WeightedGather.apply(wide, weight.float(), neighbours.index).to(source.dtype)
    return weighted_gather_reference(source, neighbours.index, weight)


def weighted_gather_reference(source: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    wide = at_least_float32(source)
    if weight.requires_grad and not source.requires_grad:  # which embedding_bag cannot take in torch 2.5
        return (gather_reference(wide, index) * weight[..., None]).sum(1).to(source.dtype)
    gathered = torch.nn.functional.embedding_bag(index, wide, per_sample_weights=weight.to(wide.dtype), mode="sum")
    return gathered.to(source.dtype)


def gaussian_gather(
    source: Tensor,  # [T, C]
    neighbours: Neighbours,
    vectors: Tensor,  # [T, k, d] from each row to its neighbours; they get no gradient
    shift: Tensor,  # [T, d]
    width: Tensor,  # a scalar
    keeps_own: Tensor | None = None,  # [T, 1] bool
) -> Tensor:
    """[T, C] `weighted_gather` under the softmax of -|vectors - shift|² / width.

    Where `keeps_own`, a row also keeps its own features, times the sigmoid of their norm.
    """
    if neighbours.use_kernels(source):
        tables = neighbours.index, neighbours.edges, neighbours.bounds
        return torch.ops.dm3d.gaussian_gather(source, shift.float(), width.float(), vectors.float(), keeps_own, *tables)
    if use_cpu_loops(wide := at_least_float32(source)):
        from .cpu.gaussian import GaussianGather

        own = torch.empty(0, 1, dtype=torch.bool) if keeps_own is None else keeps_own
        inputs = width.float(), wide, neighbours.index, vectors.float(), shift.float(), own
        return GaussianGather.apply(*inputs).to(source.dtype)
    squared = (vectors.detach() - shift[:, None]).square().sum(2)
    gathered = weighted_gather(source, neighbours, torch.softmax(-squared / width, 1))
    if keeps_own is None:
        return gathered
    own_weight = torch.linalg.vector_norm(at_least_float32(source), dim=1, keepdim=True).sigmoid() * keeps_own
    return torch.addcmul(gathered, own_weight.to(source.dtype), source)
