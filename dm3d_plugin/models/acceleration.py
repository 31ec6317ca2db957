"""Fast inference."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .fast_path import FastPath, autocast, is_capturable, mixed_precision
from .graphs import Outputs
from .inputs import InputDict, is_validated, read_coord
from .self_check import Results, repeatable
from .tasks import MASKED_LOGIT


class Accelerated:
    """What `accelerate` returns. `fast_path.verdicts` holds the outcomes of its self-check."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, compile: bool) -> None:
        self.device = next(model.parameters()).device
        self.dtype = mixed_precision(dtype, self.device)
        if is_capturable(model):
            model = copy.deepcopy(model)
            for layer in model.modules():
                if isinstance(layer, nn.Linear):
                    layer.to(self.dtype)  # once, where autocast would in every call
        self.model = model.eval()
        self.fast_path = FastPath(model, [self.dtype], compile, cuda_graphs=True)

    def __call__(self, batch: InputDict) -> Outputs:
        # Tensors that are made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            is_plain = not is_validated(batch) and "feat" not in batch and "cls_token" not in batch
            if is_plain and self.fast_path.graphs is not None:
                size = read_coord(batch)[1].common_size  # this checks all that there is to check
                batch = {**batch, "points_per_cloud": size} if size else batch
            return self.fast_path(self._infer, batch, None, self._try_batch, self._try_call)

    def _infer(self, batch: InputDict) -> Any:
        with autocast(self.device, self.dtype):
            return self.model(batch)

    def _try_batch(self, batch: InputDict, dtype: torch.dtype) -> Results:
        return self._try_call(lambda: self._infer(batch))

    def _try_call(self, call: Callable[[], Any]) -> Results:
        with repeatable(self.model):
            outputs = call()
        named = {"the features": outputs} if isinstance(outputs, Tensor) else outputs
        floats = {name: each for name, each in named.items() if isinstance(each, Tensor) and each.is_floating_point()}
        return {name: each.masked_fill(each < 0.99 * MASKED_LOGIT, 0) for name, each in floats.items()}


def accelerate(model: nn.Module, dtype: torch.dtype = torch.bfloat16, compile: bool = False) -> Accelerated:
    """A faster way to call a task model on a GPU, for inference on many batches of the same shape.

    It runs a copy of the weights in `dtype`, or in float16 on a card without bfloat16, and replays CUDA graphs.
    `compile` is faster still, after a wait for each new shape. Each of these is first compared with the plainer way,
    and dropped with a warning if it differs. On a CPU it calls the model as it is, without gradients.
    """
    with torch.inference_mode(False):
        return Accelerated(model, dtype, compile)
