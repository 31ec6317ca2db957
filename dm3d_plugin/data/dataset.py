"""Data sets for the standalone engine, and the loaders of both engines."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ..building import choose
from .batch import collate
from .cache import CachedClouds
from .readers import READERS, reader_config
from .transforms import TRANSFORMS, split_cacheable


def open_clouds(config: Mapping[str, Any]) -> CachedClouds:
    """The clouds of a split's config, after the preprocessing that leads its `transform` list."""
    preprocessing, _ = split_cacheable(config.get("transform"))
    return CachedClouds(choose(READERS, reader_config(config), "data set"), preprocessing)


class CloudDataset(Dataset):
    """The samples that a split's config describes, read without Pointcept."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        _, remaining = split_cacheable(config.get("transform"))
        self.transforms = [choose(TRANSFORMS, step, "transform") for step in remaining]
        self.clouds = open_clouds(config)
        self.loop = config.get("loop", 1)

    def __len__(self) -> int:
        return len(self.clouds) * self.loop

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.clouds[index % len(self.clouds)]
        for transform in self.transforms:
            sample = transform(sample)
        return sample


def rank_and_world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def training_loader(
    dataset: Any, batch_size: int, workers: int, seed: int, collate_fn: Callable[..., Any] = collate
) -> DataLoader:
    """This rank's batches, all of one size, in an order that depends only on the seed and `sampler.set_epoch`."""
    rank, world = rank_and_world()
    sampler: DistributedSampler = DistributedSampler(dataset, world, rank, seed=seed)
    return _loader(dataset, sampler, min(batch_size, len(sampler)), workers, collate_fn, seed + rank, drop_last=True)


def evaluation_loader(dataset: Any, batch_size: int, workers: int) -> DataLoader:
    """This rank's share of the samples. Unlike DistributedSampler, it never repeats one to even out the ranks."""
    rank, world = rank_and_world()
    return _loader(dataset, range(rank, len(dataset), world), batch_size, workers, collate, seed=0, drop_last=False)


def _loader(
    dataset: Any,
    sampler: Any,
    batch_size: int,
    workers: int,
    collate_fn: Callable[..., Any],
    seed: int,
    drop_last: bool,
) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=collate_fn,
        pin_memory=torch.cuda.is_available(),
        drop_last=drop_last,
        generator=torch.Generator().manual_seed(seed),  # or starting an epoch would draw from the global one
        persistent_workers=workers > 0,
    )
