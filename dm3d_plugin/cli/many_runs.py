"""What the commands that train many runs share."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.load import Config
from ..training.folder import RunFolder
from ..training.log import open_log
from .arguments import user_path
from .engine import Engine, add_engine, choose_engine

if TYPE_CHECKING:
    from ..experiments.sweep import Sweep


def add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=user_path, metavar="FILE", help="start each run from these")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="keep the runs that --out holds (the default)")
    earlier.add_argument("--overwrite", action="store_true", help="train them again")
    add_engine(parser)


def run_sweeps(
    sweeps: Sequence["Sweep"], out: str | Path, arguments: argparse.Namespace, report: Callable[[], str]
) -> None:
    """Train what is unfinished, one repeat of every sweep before the next, and then log the `report`."""
    engine = choose_engine(arguments)
    first_machine = arguments.machine_rank == 0
    with RunFolder(out).lock() if first_machine else nullcontext():
        for sweep in sweeps:
            if not sweep.configs[0].overwrite:
                sweep.check_earlier_runs()
            elif first_machine:
                sweep.clear()
        left = [sweep.prepare() for sweep in sweeps]
        for sweep, configs in zip(sweeps, left, strict=True):
            open_log().info(f"{len(configs)} of {len(sweep.configs)} to train in {sweep.path}")
        if pending := [config for config in chain(*zip_longest(*left)) if config]:
            _train_all(pending, engine)
        if first_machine:
            open_log().info(report())


def _train_all(configs: list[Config], engine: Engine) -> None:
    if engine.cluster is not None:
        from ..host.sweep import sweep_worker

        engine.cluster.launch(sweep_worker, configs[0], [config.to_dict() for config in configs[1:]], str(engine))
    else:
        from ..training import standalone

        for config in configs:
            open_log(user_path(config.save_path) / "train.log", append=config.resume).info(engine)
            standalone.train(config)
