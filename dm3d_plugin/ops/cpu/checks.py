"""The loops do not check their indices, so these checks stand before them."""

from numpy import ndarray
from torch import Tensor

from .compiling import compiled


@compiled
def _all_below(index: ndarray, limit: int) -> bool:
    fits = True
    for each in index.ravel():
        fits &= (each >= 0) & (each < limit)
    return fits


def check_index(index: Tensor, rows: int, sources: int) -> None:
    """`index` must name, for each of `rows` rows, some of `sources` rows."""
    if index.shape[0] != rows or not _all_below(index.contiguous().numpy(), sources):
        raise IndexError(f"A table of {len(index)} rows' neighbours does not fit {rows} rows that read {sources}")


def check_shapes(*pairs: tuple[Tensor, tuple[int, ...]]) -> None:
    for tensor, shape in pairs:
        if tensor.shape != shape:
            raise ValueError(f"An operator needs a tensor of shape {tuple(shape)}, but got {tuple(tensor.shape)}")
