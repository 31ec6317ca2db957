"""Multiply-accumulates (MACs) of one forward pass. One MAC is two FLOPs."""

from collections import Counter
from collections.abc import Callable
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .. import ops
from ..data.batch import Batch
from ..ops import Packing
from ..ops.substitution import substitute
from .baselines import sparse_convolutions

KINDS = ("layers", "scan", "sampling", "neighbours")


def _scan(u: Tensor, raw_step: Tensor, bc: Tensor, A: Tensor, *_: Any, **__: Any) -> int:
    """For each token and state element: its decay, its input and its share of the output."""
    return 3 * u.numel() * A.shape[2]


def _sampling(coord: Tensor, packing: Packing, count: int) -> int:
    return 3 * len(coord) * (count - 1)


def _search(query: Tensor, queries: Packing, coord: Tensor, packing: Packing, *_: Any, **__: Any) -> int:
    return 3 * sum(asking * size for asking, size in zip(queries.sizes, packing.sizes, strict=True))


def _grid_search(grid: ops.Grid, count: int) -> int:
    return 3 * grid.adjacent.numel()


FORMULAS: dict[Callable[..., Tensor], tuple[str, Callable[..., int]]] = {
    ops.selective_scan: ("scan", _scan),
    ops.farthest_points: ("sampling", _sampling),
    ops.nearest_neighbours: ("neighbours", _search),
    ops.ball_neighbours: ("neighbours", _search),
    ops.Grid.nearest: ("neighbours", _grid_search),
}


def count_macs(model: nn.Module, batch: Batch) -> dict[str, int]:
    """The MACs of each of KINDS. `layers` are matrix products and convolutions. This spoils the model's weights.

    The pass takes the PyTorch path whatever the back end, so that nothing hides inside a kernel.
    """
    macs: Counter[str] = Counter()
    flops = FlopCounterMode(display=False)

    def apart(operator: Callable[..., Any], kind: str, formula: Callable[..., int]) -> Callable[..., Any]:
        def counted(*arguments: Any, **keywords: Any) -> Any:
            macs[kind] += formula(*arguments, **keywords)
            if kind == "scan":  # No count depends on its result, and on long sequences its PyTorch form is slow.
                return arguments[0]
            return unwrap(operator)(*arguments, **keywords)

        return counted

    def sparse(convolve: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """With all weights and features 1, a sparse convolution's outputs add up to its MACs."""

        def counted(x: Any) -> Any:
            before = flops.get_total_flops()
            y = convolve(x.replace_feature(torch.ones_like(x.features)))
            seen_by_torch = (flops.get_total_flops() - before) // 2
            macs["layers"] += int(y.features.sum(dtype=torch.float64)) - seen_by_torch
            return y

        return counted

    for layer in sparse_convolutions(model.eval().requires_grad_(False)):
        layer.weight.fill_(1)
        layer.bias, layer.forward = None, sparse(layer.forward)
    operators = {operator: apart(operator, *counted_as) for operator, counted_as in FORMULAS.items()}
    with torch.no_grad(), ops.use_backend("torch"), substitute(operators), sdpa_kernel(SDPBackend.MATH), flops:
        model(batch)
    macs["layers"] += flops.get_total_flops() // 2
    return {kind: macs[kind] for kind in KINDS}
