"""The features that a model's head reads, taken from the pass that predicts."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import nn

from ..errors import InputError

MOST_FEATURES = 1_000_000_000  # numbers for one cloud: 4 GB


@contextmanager
def head_inputs(model: nn.Module, wanted: bool) -> Iterator[list[np.ndarray]]:
    """A list that gets the head's input [rows, C] from each pass of the model, if that is `wanted`."""
    seen: list[np.ndarray] = []
    if not wanted:
        yield seen
        return
    heads = [module for name, module in model.named_children() if name.endswith("head")]
    if not heads or isinstance(heads[0], nn.Identity):
        raise InputError("This model's backbone gives the logits itself, so it has no features apart from them.")
    with heads[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].float().numpy(force=True))):
        yield seen


def check_size(points: int, width: int) -> None:
    if points * width > MOST_FEATURES:
        raise InputError(f"{width} features for each of {points:,} points pass the limit of 4 GB. Split the cloud.")
