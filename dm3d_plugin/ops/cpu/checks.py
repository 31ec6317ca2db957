"""The loops do not check their indices, so these checks stand before them."""

from torch import Tensor


def check_index(index: Tensor, rows: int, sources: int) -> None:
    """`index` must name, for each of `rows` rows, some of `sources` rows."""
    low, high = map(int, index.aminmax()) if index.numel() else (0, -1)
    if len(index) != rows or low < 0 or high >= sources:
        raise IndexError(f"A table of {len(index)} rows that reads rows {low} to {high} does not fit {sources} rows")


def check_shapes(*pairs: tuple[Tensor, tuple[int, ...]]) -> None:
    for tensor, shape in pairs:
        if tensor.shape != shape:
            raise ValueError(f"An operator needs a tensor of shape {tuple(shape)}, but got {tuple(tensor.shape)}")
