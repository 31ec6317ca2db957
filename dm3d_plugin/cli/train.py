"""Train a model from a config."""

import argparse
import secrets
from contextlib import nullcontext

from ..training.folder import RunFolder
from ..training.log import open_log
from .arguments import add_config, config_from, user_path
from .engine import add_engine, choose_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="the run's folder (default: the config's save_path)"
    )
    parser.add_argument("--weights", type=user_path, metavar="FILE", help="start from those of its tensors that fit")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out from its last checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run's results in --out")
    add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(
        arguments,
        save_path=arguments.out,
        weight=arguments.weights,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
    )
    if config.get("seed") is None:
        config.seed = secrets.randbelow(2**31)
    folder = RunFolder(config.save_path)
    folder.check_for_training(config)
    first_machine = arguments.machine_rank == 0
    with folder.lock() if first_machine else nullcontext():
        if first_machine and not folder.holds_results():
            if not (config.get("resume") and (folder.path / "train.log").is_file()):  # Pointcept writes its own
                folder.check_config_is_ours()
            folder.write_config(config.to_dict())
        engine = choose_engine(arguments)
        if engine.cluster is not None:
            from ..host.launch import train_worker

            engine.cluster.launch(train_worker, config, str(engine))
        else:
            from ..training import standalone

            open_log(folder.path / "train.log", append=config.get("resume", False)).info(engine)
            standalone.train(config)
