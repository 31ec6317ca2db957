"""What operators and their kernels agree on. It lives here so that no kernel imports an operator."""

import torch
from torch import Tensor

LARGEST_CLOUD_IN_REGISTERS = 16384
# Where all tokens are equal but for rounding, dividing by their spread would only blow up that and the gradient.
FLAT_VARIANCE, SPREAD_EPSILON = 1e-10, 1e-5


def scan_dtype(u: Tensor) -> torch.dtype:
    """The type of a scan's result: that of its input, unless that is float16, whose range it can exceed."""
    return torch.float32 if u.dtype == torch.float16 else u.dtype
