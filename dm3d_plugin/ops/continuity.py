"""The gain on the scan's delta, from the jumps between consecutive tokens."""

import torch
from torch import Tensor

from .backend import use_cpu_loops


def continuity_gain(
    stride: Tensor,  # [T, 3] from the row before; it gets no gradient
    displacement: Tensor,  # [T, 3]
    follows: Tensor,  # [T, 1] bool, whether the row before counts
) -> Tensor:
    """[T, 1] one plus the tanh of the distance from the row before, once both are displaced."""
    if use_cpu_loops(displacement):
        from .cpu.continuity import ContinuityGain

        return ContinuityGain.apply(stride.float(), displacement, follows)
    jump = stride.detach() + displacement - displacement.roll(1, 0)
    return 1 + torch.linalg.vector_norm(jump * follows, dim=1, keepdim=True).tanh()
