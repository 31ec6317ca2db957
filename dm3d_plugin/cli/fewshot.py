"""Train and score the folds of few-shot settings, and report the mean and spread.

The same command continues an interrupted sweep, and keeps its finished folds.
"""

import argparse
from itertools import product

from ..errors import InputError
from ..training.log import open_log
from .arguments import add_config, config_from, user_path
from .many_runs import add_sweep, run_sweeps

SET_BY_FLAGS = (".way", ".shot", ".fold", ".num_classes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--way", type=int, nargs="+", default=[5, 10], metavar="N", help="classes (default: 5 10)")
    parser.add_argument(
        "--shot", type=int, nargs="+", default=[10, 20], metavar="N", help="shapes of each class (default: 10 20)"
    )
    parser.add_argument("--folds", type=int, default=10, metavar="N", help="run the first N folds (default: 10)")
    parser.add_argument("--out", type=user_path, metavar="DIR", help="the sweep's folder (default: the save_path)")
    add_sweep(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..building import require_count
    from ..experiments.fewshot import Setting, describe
    from ..training.checks import check_settings

    config = config_from(arguments, save_path=arguments.out, weight=arguments.weights, overwrite=arguments.overwrite)
    for key in (option.partition("=")[0] for option in arguments.options):
        if key.endswith(SET_BY_FLAGS):
            raise InputError(f"The sweep sets {key} itself. Use --way, --shot and --folds.")
    check_settings(config)
    require_count("A sweep's seed", config.seed, least=0)
    folds = require_count("--folds", arguments.folds)
    settings = [Setting(config, *size, folds) for size in dict.fromkeys(product(arguments.way, arguments.shot))]

    def report() -> str:
        return "\n".join(f"Result: {describe(setting.summarise())}" for setting in settings)

    for setting in settings:
        open_log().info(setting.description)
    run_sweeps(settings, config.save_path, arguments, report)
