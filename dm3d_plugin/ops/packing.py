"""Clouds or sequences of any sizes, laid end to end in the rows of one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True, eq=False)
class Packing:
    """Where each cloud lies. The sizes are known on the host, so no operator has to wait for the device."""

    offset: Tensor  # [B] cumulative ends, as in Pointcept
    position_ids: Tensor  # [T] int32, each row's place in its cloud
    sizes: tuple[int, ...]
    common_size: int  # 0 if the sizes differ

    @staticmethod
    def uniform(count: int, size: int, device: torch.device | str) -> "Packing":
        offset = torch.arange(size, count * size + 1, size, device=device)
        position_ids = torch.arange(size, dtype=torch.int32, device=device).repeat(count)
        return Packing(offset, position_ids, (size,) * count, size)

    @staticmethod
    def from_sizes(sizes: Sequence[int], device: torch.device | str) -> "Packing":
        if not sizes:
            raise InputError("The batch holds no clouds.")
        if min(sizes) < 1:
            raise InputError(f"Cloud {sizes.index(min(sizes))} of the batch is empty: `offset` must increase.")
        if min(sizes) == max(sizes):
            return Packing.uniform(len(sizes), sizes[0], device)
        bounds = torch.tensor([0, *accumulate(sizes)]).to(device, non_blocking=True)
        offset, row = bounds[1:].clone(), torch.arange(sum(sizes), device=device)
        position_ids = row - bounds[torch.searchsorted(offset, row, right=True)]
        return Packing(offset, position_ids.int(), tuple(sizes), 0)

    @staticmethod
    def from_offset(offset: Tensor) -> "Packing":
        """Reads `offset` [B] back from its device."""
        ends = offset.tolist()
        return Packing.from_sizes([end - start for start, end in zip([0, *ends], ends, strict=False)], offset.device)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def rows(self) -> int:
        return self.position_ids.shape[0]

    @property
    def starts(self) -> Tensor:
        """[B] the first row of each cloud."""
        if self.common_size:
            return self.offset - self.common_size
        return torch.nn.functional.pad(self.offset[:-1], (1, 0))

    def has_size(self, size: int) -> bool:
        """Whether every cloud is known to have `size` rows. In export, the size is a symbol, and is not known."""
        return isinstance(self.common_size, int) and self.common_size == size

    def dense(self, rows: Tensor) -> Sequence[Tensor]:
        """View `rows` [T, ...] as dense batches [b, size, ...]: one for equal sizes, or else one a cloud."""
        if self.common_size:
            return [rows.unflatten(0, (self.count, self.common_size))]
        return [cloud[None] for cloud in rows.split(list(self.sizes))]

    def reduce(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Apply a function from dense batches [b, size, ...] to [b, ...], giving [B, ...]."""
        results = [function(*clouds) for clouds in zip(*[self.dense(each) for each in rows], strict=True)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def map(self, function: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Apply a function from dense batches [b, size, ...] to [b, size', ...], giving packed rows."""
        return self.reduce(lambda *clouds: function(*clouds).flatten(0, 1), *rows)

    def broadcast(self, values: Tensor) -> Tensor:
        """Give each row its cloud's value: [B, ...] to [T, ...]. The gradient is a plain sum, with no atomics."""
        if self.common_size:
            return values[:, None].expand(-1, self.common_size, *values.shape[1:]).flatten(0, 1)
        clouds = zip(values.unbind(), self.sizes, strict=True)
        return torch.cat([value.expand(size, *value.shape) for value, size in clouds])

    def argsort(self, keys: Tensor) -> Tensor:
        """[T] rows that sort each cloud by its `keys` [T], stably."""
        return self.map(lambda cloud: cloud.argsort(dim=1, stable=True), keys) + self.broadcast(self.starts)

    def check(self, name: str, rows: int) -> None:
        if rows != self.rows:
            raise InputError(f"`{name}` has {rows} rows, but `offset` ends at {self.rows}.")
