"""Data sets for the standalone engine, and the loaders of both engines."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ..building import choose
from ..errors import InputError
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


class BalancedSampler(DistributedSampler):
    """Draws each object in proportion to its class's size to the power of -`balance`: with 1, all classes alike."""

    def __init__(self, dataset: Any, world: int, rank: int, seed: int, balance: float) -> None:
        super().__init__(dataset, world, rank, seed=seed)
        key = next((key for key in ("category", "cls_token") if key in dataset[0]), None)
        if key is None:
            raise InputError("class_balance needs a class or a category for each cloud, and these have none.")
        classes = torch.tensor([int(dataset[index][key]) for index in range(len(dataset))])
        self.weights = classes.bincount()[classes].double() ** -balance

    def __iter__(self) -> Iterator[int]:
        """Systematic sampling: each object comes up as often as its weight says, rounded up or down."""
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(len(self.weights), generator=generator)
        ends = self.weights[order].cumsum(0)
        marks = torch.randperm(self.total_size, generator=generator) + torch.rand((), generator=generator).double()
        drawn = order[torch.searchsorted(ends, marks * (ends[-1] / self.total_size)).clamp(max=len(order) - 1)]
        return iter(drawn[self.rank :: self.num_replicas].tolist())


def training_loader(
    dataset: Any,
    batch_size: int,
    workers: int,
    seed: int,
    collate_fn: Callable[..., Any] = collate,
    balance: float = 0.0,
) -> DataLoader:
    """This rank's batches, all of one size, in an order that depends only on the seed and `sampler.set_epoch`."""
    rank, world = rank_and_world()
    sampler: DistributedSampler = DistributedSampler(dataset, world, rank, seed=seed)
    if balance:
        sampler = BalancedSampler(dataset, world, rank, seed, balance)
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
