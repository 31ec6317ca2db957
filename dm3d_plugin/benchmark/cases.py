"""The calls that `--ops` times: each operator with random arguments of realistic shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..errors import InputError
from ..ops import Neighbours, Packing
from ..ops.scan import selective_scan_reference
from .inputs import ROOM_POINTS, Inputs
from .measuring import Call

PATHS, STATES, CHANNELS, INNER = 3, 16, 384, 768
TOKENS, PATCH_SIZE, EMBEDDING = 129, 32, 512

Sizes = tuple[int, ...]
Prepared = tuple[Call, Sequence[Tensor]]  # a forward pass, and the tensors that get gradients


def _equal(*shapes: tuple[int, int]) -> list[Sizes]:
    return [(length,) * count for count, length in shapes]


SCANS = {
    "cuda": [
        *_equal((32, 129), (32, 128), (1, 129), (16, 1024), (2, 8192)),
        *_equal((1024, 16), (128, 128), (8, 2048)),  # equal totals, like the next
        (1, 63, 64, 65, 300, 1700, 5000, 9191),
    ],
    "cpu": [*_equal((4, 129), (1, 129), (32, 16), (4, 128), (1, 512)), (1, 63, 64, 65, 319)],
}
SAMPLINGS = (1024, 128), (2048, 512), (8192, 1200)
CLOUDS = {"cuda": 32, "cpu": 4}


@dataclass(frozen=True)
class Data:
    """Random arguments for clouds or sequences of the given sizes."""

    packing: Packing

    @property
    def device(self) -> torch.device:
        return self.packing.offset.device

    def weights(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, requires_grad=True)

    def values(self, *shape: int) -> Tensor:
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=True)

    def features(self, channels: int) -> Tensor:
        return self.values(self.packing.rows, channels)

    def coord(self) -> Tensor:
        """On the unit sphere."""
        return torch.nn.functional.normalize(torch.randn(self.packing.rows, 3, device=self.device))

    def neighbours(self) -> Neighbours:
        coord = self.coord()
        return Neighbours.of(ops.nearest_neighbours(coord, self.packing, coord, self.packing, 4), self.packing)


def _call(function: Callable[..., Any], *arguments: Any) -> Prepared:
    return partial(function, *arguments), [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]


def _scan_arguments(data: Data) -> list[Tensor]:
    rows = data.packing.rows
    A = -torch.arange(1.0, STATES + 1, device=data.device).repeat(PATHS, INNER, 1)
    step_bias = torch.full((PATHS, INNER), -4.0, device=data.device)  # steps about as large as a new model's
    sequences = [data.values(PATHS, rows, width) for width in (INNER, INNER, 2 * STATES)]
    return [*sequences, A.requires_grad_(), data.weights(PATHS, INNER), step_bias.requires_grad_()]


def _scan(data: Data, scan: Callable[..., Tensor] = ops.selective_scan) -> Prepared:
    return _call(scan, *_scan_arguments(data), data.packing)


def _mamba_scan(data: Data) -> Prepared:
    """One call for each path, on tensors that are already in mamba-ssm's layout, [batch, channels, length]."""
    scan = import_module("mamba_ssm.ops.selective_scan_interface").selective_scan_fn
    if not data.packing.common_size:
        raise InputError("mamba-ssm's scan takes only sequences of one length")
    paths = []
    for u, raw_step, bc, A, skip, step_bias in zip(*_scan_arguments(data), strict=True):
        u, raw_step, B, C = (data.packing.dense(x)[0].mT for x in (u, raw_step, *bc.chunk(2, 1)))
        paths.append([x.detach().contiguous().requires_grad_() for x in (u, raw_step, A, B, C, skip, step_bias)])
    leaves = [x for path in paths for x in path]
    return lambda: [scan(*path[:6], delta_bias=path[6], delta_softplus=True) for path in paths], leaves


def _search(data: Data, search: Callable[..., Tensor], *settings: float) -> Prepared:
    queries = Data(Packing.uniform(data.packing.count, 128, data.device))
    return _call(search, queries.coord(), queries.packing, data.coord(), data.packing, *settings)


def _sampling(data: Data, count: int) -> Prepared:
    return _call(ops.farthest_points, data.coord(), data.packing, count)


def _ordering(data: Data) -> Prepared:
    return _call(ops.curve_order, data.coord(), data.packing, 0.02)


def _convolution(data: Data) -> Prepared:
    inputs = [data.features(INNER) for _ in range(PATHS)]
    filters = [ops.Filter(data.weights(4, INNER), data.weights(INNER)) for _ in range(PATHS)]
    leaves = [*inputs, *(x for each in filters for x in (each.weight, each.bias))]
    return partial(ops.sequence_conv, inputs, filters, data.packing, silu=True), leaves


def _maximum(data: Data) -> Prepared:
    return _call(ops.group_max, data.values(data.packing.rows, PATCH_SIZE, CHANNELS))


def _normalising(data: Data) -> Prepared:
    x, shift = data.values(data.packing.rows, PATCH_SIZE, EMBEDDING), data.features(EMBEDDING)
    return _call(ops.batch_norm_relu, x, shift, torch.nn.BatchNorm1d(EMBEDDING, device=data.device))


def _gating(data: Data) -> Prepared:
    tensors = data.values(PATHS, data.packing.rows, INNER), data.features(INNER), data.features(INNER)
    return _call(lambda scanned, *gates: ops.cross_gate(scanned, gates), *tensors)


def _pooling(data: Data) -> Prepared:
    rows = data.packing.rows
    closeness, weights = torch.rand(rows, 4, device=data.device), map(data.weights, (rows, 2 * CHANNELS, 2 * CHANNELS))
    return _call(ops.softmax_pool, data.features(CHANNELS), data.neighbours(), closeness, *weights)


def _around(data: Data, operator: Callable[[Tensor, Neighbours], Tensor]) -> Prepared:
    return _call(operator, data.features(CHANNELS), data.neighbours())


def _blending(data: Data) -> Prepared:
    return _call(ops.weighted_gather, data.features(CHANNELS), data.neighbours(), data.weights(data.packing.rows, 4))


def _grids(data: Data) -> Prepared:
    coord = Inputs("rooms", 0.02, 0, 1).batch(data.packing.common_size, data.packing.count, labelled=False)["coord"]
    return _call(ops.build_grids, coord.to(data.device), data.packing, 0.02, range(5))


def _grid_convolution(data: Data) -> Prepared:
    finest = _grids(data)[0]()[0]
    return _call(ops.grid_conv, data.values(len(finest.keys), 64), data.values(27, 64, 64), finest.adjacent)


@dataclass(frozen=True)
class Case:
    operator: str
    sizes: Sizes
    detail: str
    prepare: Callable[[Data], Prepared]

    @property
    def shape(self) -> str:
        sizes = self.sizes
        length = sizes[0] if len(set(sizes)) == 1 else f"{min(sizes)}..{max(sizes)}"
        return f"{len(sizes)} × {length}{self.detail}"


def cases(device: torch.device) -> list[Case]:
    """Apart from the scan's and the sampling's, the shapes are those of the ModelNet40 classifier or a room."""
    clouds = CLOUDS[device.type]
    points, tokens, room = (1024,) * clouds, (TOKENS,) * clouds, (ROOM_POINTS[device.type],)
    return [
        *(Case("selective_scan", sizes, "", _scan) for sizes in SCANS[device.type]),
        *(Case("farthest_points", (size,) * clouds, f" → {n}", partial(_sampling, count=n)) for size, n in SAMPLINGS),
        Case("nearest_neighbours", points, " → 128 × 32", lambda data: _search(data, ops.nearest_neighbours, 32)),
        Case("ball_neighbours", tokens, " → 128 × 4", lambda data: _search(data, ops.ball_neighbours, 4, 0.1)),
        Case("curve_order", tokens, "", _ordering),
        Case("sequence_conv", tokens, f" × {INNER}", _convolution),
        Case("cross_gate", tokens, f" × {INNER}", _gating),
        Case("softmax_pool", tokens, f" × {CHANNELS}", _pooling),
        *(
            Case(operator.__name__, tokens, f" × {CHANNELS}", partial(_around, operator=operator))
            for operator in (ops.gather, ops.difference_means, ops.difference_moments)
        ),
        Case("group_max", tokens, f" × {PATCH_SIZE} × {CHANNELS}", _maximum),
        Case("batch_norm_relu", tokens, f" × {PATCH_SIZE} × {EMBEDDING}", _normalising),
        Case("weighted_gather", tokens, f" × {CHANNELS}", _blending),
        Case(
            "neighbour_max",
            points,
            " × 64",
            lambda data: _call(ops.neighbour_max, data.features(64), data.neighbours()),
        ),
        Case("build_grids", room, " → 5 grids", _grids),
        Case("grid_conv", room, " × 64", _grid_convolution),
    ]


OTHER_SCANS: dict[str, Callable[[Data], Prepared]] = {
    "mamba-ssm": _mamba_scan,
    "loop": partial(_scan, scan=selective_scan_reference),
}


def choose_cases(names: Sequence[str], device: torch.device) -> list[Case]:
    """The cases of the operators whose names contain one of `names`, or all."""
    known = cases(device)
    for name in names:
        if not any(name in case.operator for case in known):
            raise InputError(f"No operator is named {name!r}: {', '.join(dict.fromkeys(c.operator for c in known))}.")
    return [case for case in known if not names or any(name in case.operator for name in names)]
