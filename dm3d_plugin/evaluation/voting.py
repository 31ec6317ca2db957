"""Test-time voting: a classifier's logits, averaged over randomly augmented copies of each cloud."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import POINT_KEYS, Batch, collate, to_device

CPU = torch.device("cpu")


class Voting(nn.Module):
    """A cloud's copies depend only on the seed and its name: not on its batch, its rank or the device."""

    def __init__(self, classifier: nn.Module, augment: Callable[[Batch], Batch], votes: int, seed: int) -> None:
        super().__init__()
        self.classifier, self.augment, self.votes, self.seed = classifier, augment, votes, seed

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        clouds = zip(_split(batch), batch["name"], strict=True)
        rounds = zip(*(self.copies(cloud, name) for cloud, name in clouds), strict=True)
        device = batch["coord"].device
        logits = [self.classifier(to_device(collate(copies), device))["cls_logits"] for copies in rounds]
        return {"cls_logits": torch.stack(logits).mean(0)}

    def copies(self, cloud: dict[str, Tensor], name: str) -> list[dict[str, Tensor]]:
        seed = np.random.SeedSequence([self.seed, zlib.crc32(name.encode(errors="replace"))]).generate_state(1)[0]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            return _split(self.augment(to_device(collate([cloud] * self.votes), CPU)))


def _split(batch: Batch) -> list[dict[str, Tensor]]:
    """Each cloud's per-point fields, on the CPU."""
    fields = {key: batch[key].cpu().split(list(batch["sizes"])) for key in POINT_KEYS if key in batch}
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
