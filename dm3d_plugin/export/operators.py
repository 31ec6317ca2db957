"""The forms of the operators that export traces: for one cloud, with loops that stay loops in the graph."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops import Neighbours, Packing, ordering
from ..ops.resampling import gather_reference

FAR = 1e30  # the squared distance of a point that is never found


def loop(step: Callable[..., list[Tensor]], state: list[Tensor], inputs: list[Tensor], *constants: Tensor) -> Any:
    """ONNX's Scan: `step(*state, *rows of inputs, *constants)` gives the next state, and then a row of each result.

    Returns the last state, and then the results.
    """
    return torch.ops.higher_order.scan(step, state, inputs, constants)


def selective_scan(
    u: Tensor, raw_step: Tensor, bc: Tensor, A: Tensor, skip: Tensor, step_bias: Tensor, packing: Packing
) -> Tensor:
    def advance(state: Tensor, step: Tensor, drive: Tensor, b: Tensor, c: Tensor, rates: Tensor) -> list[Tensor]:
        state = torch.exp(step * rates) * state + b * drive  # [P, N, E]
        return [state, torch.bmm(c, state)]

    step, rates = F.softplus(raw_step + step_bias[:, None]), A.mT.contiguous()
    step, drive, b, c = (each.transpose(0, 1)[:, :, None] for each in (step, step * u, *bc.chunk(2, 2)))
    _, y = loop(advance, [torch.zeros_like(rates)], [step, drive, b.mT, c], rates)
    return y[:, :, 0].transpose(0, 1) + skip[:, None] * u


def farthest_points(coord: Tensor, packing: Packing, count: int) -> Tensor:
    def choose(nearest: Tensor, _: Tensor, axes: Tensor) -> list[Tensor]:
        chosen = nearest.argmax(0, keepdim=True)
        return [torch.minimum(nearest, _squared_length(axes - axes.index_select(1, chosen))), chosen]

    axes = coord.T.contiguous()
    return loop(choose, [torch.full_like(axes[0], torch.inf)], [torch.arange(count)], axes)[1].T


def nearest_neighbours(query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int) -> Tensor:
    return _smallest(_squared_distances(query, coord), count)


def ball_neighbours(
    query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int, radius: float
) -> Tensor:
    return _smallest(torch.where(_squared_distances(query, coord) < radius * radius, 0.0, FAR), count)


def hilbert_levels(axes: list[Tensor]) -> list[Tensor]:
    bits, state = torch.tensor(ordering.LEVEL_BITS, dtype=axes[0].dtype), [axis.contiguous() for axis in axes]
    return loop(lambda x, y, z, bit: ordering.hilbert_level([x, y, z], bit), state, [bits])


def weighted_gather(source: Tensor, neighbours: Neighbours, weight: Tensor) -> Tensor:
    return (weight[:, None] @ gather_reference(source, neighbours.index))[:, 0]


def neighbour_max(source: Tensor, neighbours: Neighbours, relative: bool = False) -> Tensor:
    top = gather_reference(source, neighbours.index).amax(1)
    return top - source if relative else top


def _squared_length(axes: Tensor) -> Tensor:
    """Of `axes` [3, ...], summed in the order of the ordinary operators, so that the same distances tie."""
    x, y, z = (axes * axes).unbind()
    return x + y + z


def _squared_distances(query: Tensor, coord: Tensor) -> Tensor:
    distance = _squared_length(query.T[:, :, None] - coord.T[:, None])
    return torch.where(distance < FAR, distance, FAR)


def _smallest(rank: Tensor, count: int) -> Tensor:
    """[Q, count] columns of `rank` [Q, N]. Ties go to the lower, and the first stands in for those that are FAR."""
    rank = F.pad(rank, (0, count), value=FAR)
    # topk settles ties as it likes, so the column goes into the bits that float64 has beyond float32.
    keys = (rank.double() + 2.0**-126) * (1 + torch.arange(rank.shape[1]).double() * 2.0**-51)
    index = keys.topk(count, largest=False).indices
    return torch.where(rank.gather(1, index) < FAR, index, index[:, :1])


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    ops.selective_scan: selective_scan,
    ops.farthest_points: farthest_points,
    ops.nearest_neighbours: nearest_neighbours,
    ops.neighbour_max: neighbour_max,
    ops.ball_neighbours: ball_neighbours,
    ordering.hilbert_levels: hilbert_levels,
    ops.weighted_gather: weighted_gather,
}
