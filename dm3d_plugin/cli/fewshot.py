"""Train and score the folds of few-shot settings, and report the mean and spread.

The same command continues an interrupted sweep, and keeps its finished folds.
"""

import argparse
import gc
from contextlib import nullcontext
from itertools import product

from ..errors import InputError
from ..training.config import Config
from ..training.folder import RunFolder, open_log
from .arguments import add_config, config_from, user_path
from .engine import Engine, add_engine, choose_engine

SET_BY_FLAGS = (".way", ".shot", ".fold", ".num_classes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--way", type=int, nargs="+", default=[5, 10], metavar="N", help="classes (default: 5 10)")
    parser.add_argument(
        "--shot", type=int, nargs="+", default=[10, 20], metavar="N", help="shapes of each class (default: 10 20)"
    )
    parser.add_argument("--folds", type=int, default=10, metavar="N", help="run the first N folds (default: 10)")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="the sweep's folder (default: the save_path)")
    parser.add_argument("--weights", type=user_path, metavar="FILE", help="start each fold from these")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="keep the folds that --out holds (the default)")
    earlier.add_argument("--overwrite", action="store_true", help="train them again")
    add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..data.builder import require_count
    from ..training.checks import check_settings
    from ..training.fewshot import Setting, describe

    config = config_from(arguments, save_path=arguments.out, weight=arguments.weights, overwrite=arguments.overwrite)
    for key in (option.partition("=")[0] for option in arguments.options):
        if key.endswith(SET_BY_FLAGS):
            raise InputError(f"The sweep sets {key} itself. Use --way, --shot and --folds.")
    check_settings(config)
    require_count("A sweep's seed", config.seed, least=0)
    folds = require_count("--folds", arguments.folds)
    settings = [Setting(config, *size, folds) for size in dict.fromkeys(product(arguments.way, arguments.shot))]
    engine = choose_engine(arguments)
    first_machine = arguments.machine_rank == 0
    with RunFolder(config.save_path).lock() if first_machine else nullcontext():
        for setting in settings:
            if not config.overwrite:
                setting.check_earlier_folds()
            elif first_machine:
                setting.clear()
        pending = []
        for setting in settings:
            left = setting.prepare()
            open_log().info(f"{setting.description}: {len(left)} of {folds} to train, in {setting.path}")
            pending += left
        if pending:
            _train_all(pending, engine)
        if first_machine:
            for setting in settings:
                open_log().info(f"Result: {describe(setting.summarise())}")


def _train_all(configs: list[Config], engine: Engine) -> None:
    if engine.cluster is not None:
        from ..host.fewshot import sweep_worker

        engine.cluster.launch(sweep_worker, configs[0], [config.to_dict() for config in configs[1:]], str(engine))
    else:
        from ..training import standalone

        for config in configs:
            open_log(user_path(config.save_path) / "train.log", append=config.resume).info(engine)
            standalone.train(config)
            gc.collect()  # A run's CUDA graphs hold their memory in reference cycles.
