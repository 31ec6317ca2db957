"""What operators and their kernels agree on. It lives here so that no kernel imports an operator."""

import torch
from torch import Tensor

LARGEST_CLOUD_IN_REGISTERS = 16384
LARGEST_CLOUD_OF_A_PROGRAM = 1025  # where one program walks through a cloud: 1,024 tokens and the class token
MOST_PATHS = 3  # in one launch
# Where all tokens are equal but for rounding, dividing by their spread would only blow up that and the gradient.
FLAT_VARIANCE, SPREAD_EPSILON = 1e-10, 1e-5


def scan_dtype(u: Tensor) -> torch.dtype:
    """The type of a scan's result: that of its input, unless that is float16, whose range it can exceed."""
    return torch.float32 if u.dtype == torch.float16 else u.dtype
