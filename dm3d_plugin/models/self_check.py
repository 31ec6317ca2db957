"""Compares a faster way of running a model with the plainer way below it, and keeps the verdicts."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .layers import DropPath

Results = dict[str, Tensor]  # what a trial gave, by the name that messages use
GRADIENT = "the gradient of "
NOISE_FACTOR = 4  # how much further than rounding alone the results may move
PASSED, FAILED, UNCHECKED = "passed", "failed", "not checked"

logger = logging.getLogger(__name__)


class Mismatch(Exception):
    """The faster way gave other results."""


class NoReference(Exception):
    """The plainer way failed too, so there is nothing to compare with."""


class NotFinite(NoReference):
    """The plainer way overflowed on this batch. A later batch may do."""


class Verdicts(dict[str, str]):
    """The outcome of each layer's latest check. It starts with PASSED, FAILED or UNCHECKED."""

    def has_failed(self, layer: str) -> bool:
        return self.get(layer, "").startswith(FAILED)

    def rules_out(self, layer: str) -> bool:
        return not self.get(layer, PASSED).startswith(PASSED)

    def check(self, layer: str, fallback: str, check: Callable[[], float]) -> bool:
        """Whether `check` returned. It gives its largest error, as a fraction of what is allowed."""
        try:
            error = check()
        except NotFinite:
            return False
        except NoReference as reason:
            self[layer] = f"{UNCHECKED}: {reason}"
            logger.warning(f"The self-check of the {layer} could not run: {reason}")
            return False
        except Exception as failure:  # Compilers and captures raise nearly anything.
            self[layer] = f"{FAILED}: {_describe(failure)}"
            logger.warning(f"The {layer} failed the self-check ({_describe(failure)}). Continuing {fallback}.")
            return False
        if layer not in self:
            logger.info(f"The {layer} passed the self-check.")
        self[layer] = f"{PASSED}, with {error:.0%} of the allowed error"
        return True


def _describe(failure: Exception) -> str:
    text = " ".join(str(failure).split())[:300]
    return text if isinstance(failure, Mismatch) else f"{type(failure).__name__}: {text}"


def reference(trial: Callable[[], Results]) -> Results:
    try:
        results = trial()
    except Exception as failure:
        raise NoReference(_describe(failure)) from failure
    if not _norms(results.values()).isfinite().all():
        raise NotFinite
    return results


def distances(first: Results, second: Results) -> Tensor:
    """[results] how far each of `second` lies from that of `first`."""
    if unmatched := first.keys() ^ second.keys():
        raise Mismatch(f"only one of the two ways gives {min(unmatched)}")
    return _norms(second[name].float() - value.float() for name, value in first.items())


def _norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(each.float()) for each in tensors]).cpu().double()


def compare(expected: Results, noise: Tensor, actual: Results, dtype: torch.dtype = torch.float32) -> float:
    """The largest error as a fraction of what the `distances` from rounding allow. Above 1, it raises."""
    sizes, errors = _norms(expected.values()), distances(expected, actual).nan_to_num(torch.inf, torch.inf)
    allowed = NOISE_FACTOR * noise + max(1e-2, 4 * torch.finfo(dtype).eps) * sizes + 1e-12
    # A gradient whose terms cancel, as a bias's do before a norm, is all rounding. It is judged beside the others.
    is_gradient = torch.tensor([name.startswith(GRADIENT) for name in expected])
    allowed += is_gradient * (0.25 * noise[is_gradient].norm() + 1e-4 * sizes[is_gradient].norm())
    worst = int((errors / allowed).argmax())
    if errors[worst] > allowed[worst]:
        raise Mismatch(
            f"{list(expected)[worst]}, of size {sizes[worst]:.3g}, is off by {errors[worst]:.3g}, "
            f"and rounding explains {noise[worst]:.3g}"
        )
    return float(errors[worst] / allowed[worst])


def rounding_noise(model: nn.Module, dtype: torch.dtype, expected: Results, trial: Callable[[], Results]) -> Tensor:
    """[results] how far they move when the weights move by about the rounding error of `dtype`.

    No fixed tolerance would do: a maximum or a ReLU turns a rounding error into another gradient.
    """
    parameters, scale, found = list(model.parameters()), max(torch.finfo(dtype).eps / 4, 1e-4), []
    generator = torch.Generator(parameters[0].device).manual_seed(0)
    for _ in range(2):
        with restoring(parameters):
            for each in parameters:
                each.data.mul_(1 + scale * torch.randn(each.shape, generator=generator, device=each.device))
            found.append(distances(expected, reference(trial)))
    return torch.maximum(*found)


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies of `tensors`, and afterwards put their values back in place."""
    saved = [each.detach().clone() for each in tensors]
    try:
        yield saved
    finally:
        for each, value in zip(tensors, saved, strict=True):
            each.data.copy_(value)


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """The same random numbers each time, which are then put back. No dropout, since compiled code draws others."""
    device, python_state, numpy_state = next(model.parameters()).device, random.getstate(), np.random.get_state()
    survivals = [layer.survival for layer in model.modules() if isinstance(layer, DropPath)]
    synchronised = [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm) and layer.training]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), restoring(survivals):
            for survival in survivals:
                survival.fill_(1)
            for layer in synchronised:  # or it would wait for ranks whose check has ended
                layer.eval()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for layer in synchronised:
            layer.train()
