"""The choice between Pointcept and the standalone engine."""

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from ..host.launch import Cluster


@dataclass
class Engine:
    cluster: "Cluster | None"  # None for the standalone engine
    reason: str

    def __str__(self) -> str:
        return f"Engine: {'pointcept' if self.cluster else 'standalone'} ({self.reason})"


def add_engine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--engine",
        choices=("auto", "pointcept", "standalone"),
        default="auto",
        help="auto takes Pointcept if there is CUDA and it is importable or named by POINTCEPT_ROOT",
    )
    group.add_argument("--num-gpus", type=int, default=1, metavar="N", help="on each machine; several need Pointcept")
    group.add_argument("--num-machines", type=int, default=1, metavar="N")
    group.add_argument("--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    group.add_argument("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of the first machine")


def choose_engine(arguments: argparse.Namespace) -> Engine:
    if arguments.num_gpus < 1 or not 0 <= arguments.machine_rank < arguments.num_machines:
        raise InputError("--num-gpus must be at least 1, and --machine-rank from 0 to one below --num-machines.")
    obstacle = "--engine standalone was given" if arguments.engine == "standalone" else _obstacle_to_pointcept()
    if obstacle is None:
        from ..host import POINTCEPT_ROOT
        from ..host.launch import Cluster

        cluster = Cluster(arguments.num_gpus, arguments.num_machines, arguments.machine_rank, arguments.dist_url)
        return Engine(cluster, f"found in {POINTCEPT_ROOT}")
    if arguments.engine == "pointcept":
        raise InputError(f"--engine pointcept cannot run: {obstacle}.")
    if arguments.num_gpus * arguments.num_machines > 1:
        raise InputError(f"Several GPUs or machines need the Pointcept engine, but {obstacle}.")
    if any(option.startswith(("hooks", "test.")) for option in arguments.options):
        raise InputError(f"Only the Pointcept engine reads hooks and test, but {obstacle}.")
    return Engine(None, obstacle)


def _obstacle_to_pointcept() -> str | None:
    import torch

    try:
        torch.zeros(1).cuda()  # Pointcept calls this everywhere.
    except (AssertionError, RuntimeError):
        return "there is no usable CUDA device, which Pointcept needs"
    try:
        import dm3d_plugin.host  # noqa: F401
    except ModuleNotFoundError as error:
        return str(error)
    return None
