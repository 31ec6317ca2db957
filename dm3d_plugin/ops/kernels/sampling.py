"""Farthest point sampling: one program a cloud, which stays in registers if it fits."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..contract import LARGEST_CLOUD_IN_REGISTERS
from .launch import cloud_rows, launch, load_points


@triton.jit
def _farthest(nearest: tensor, i: tensor) -> tuple[tensor, ...]:
    """Floats that are not negative order like their bits, and an integer reduction is one instruction."""
    bits = nearest.to(tl.int32, bitcast=True)
    top = tl.max(bits, 0)
    return top, tl.min(tl.where(bits == top, i, 2147483647), 0)


@triton.jit
def _squared_distances(x: tensor, y: tensor, z: tensor, POINT: tensor) -> tensor:
    dx, dy, dz = x - tl.load(POINT), y - tl.load(POINT + 1), z - tl.load(POINT + 2)
    return dx * dx + dy * dy + dz * dz


@triton.jit(do_not_specialize=["count"])
def _sample(COORD: tensor, OFFSET: tensor, NEAREST: tensor, CHOSEN: tensor, count: tensor, BLOCK: tl.constexpr) -> None:
    start, size = cloud_rows(OFFSET, tl.program_id(0))
    COORD, CHOSEN = COORD + 3 * start, CHOSEN + tl.program_id(0).to(tl.int64) * count
    i = tl.arange(0, BLOCK)
    x, y, z = load_points(COORD, i, i < size)
    nearest = tl.where(i < size, float("inf"), -1.0)
    last, done = tl.zeros((), tl.int32), 0
    while done < count:
        tl.store(CHOSEN + done, start + last)
        LAST = COORD + 3 * last.to(tl.int64)
        nearest = tl.minimum(nearest, _squared_distances(x, y, z, LAST))
        top, last = _farthest(nearest, i)
        if NEAREST is not None:  # the points past the first block keep their distances in memory
            passed = BLOCK
            while passed < size:
                j = passed + i
                far_x, far_y, far_z = load_points(COORD, j.to(tl.int64), j < size)
                far = tl.minimum(
                    tl.load(NEAREST + start + j, j < size, -1.0), _squared_distances(far_x, far_y, far_z, LAST)
                )
                tl.store(NEAREST + start + j, far, j < size)
                far_top, far_last = _farthest(far, j)
                last, top = tl.where(far_top > top, far_last, last), tl.maximum(top, far_top)
                passed += BLOCK
        done += 1


@torch.library.custom_op("dm3d::farthest_points", mutates_args=())
def farthest_points(coord: Tensor, offset: Tensor, count: int, longest: int) -> Tensor:
    fits = longest <= LARGEST_CLOUD_IN_REGISTERS
    block = max(32, triton.next_power_of_2(longest)) if fits else LARGEST_CLOUD_IN_REGISTERS // 2
    nearest = None if fits else coord.new_full((len(coord),), torch.inf)
    chosen = offset.new_empty(len(offset), count)
    warps = min(max(block // 256, 1), 4 if block <= 2048 else 8 if fits and block <= 8192 else 16)
    # Fused multiply-adds would round the distances, and so break ties, differently from the CPU.
    arguments = coord.contiguous(), offset, nearest, chosen, count, block
    launch(_sample, (len(offset),), *arguments, num_warps=warps, enable_fp_fusion=False)
    return chosen


farthest_points.register_fake(lambda coord, offset, count, longest: offset.new_empty(offset.shape[0], count))
