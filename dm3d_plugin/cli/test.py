"""Score saved weights on a data set's test split, or on a folder of your own files."""

import argparse

from ..training.folder import RunFolder
from ..training.log import open_log
from .arguments import CONFIG_HELP, add_overrides, config_from, user_path
from .engine import add_engine, choose_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", "--config-file", help=f"{CONFIG_HELP}; by default the weights decide")
    add_overrides(parser)
    parser.add_argument(
        "--weights",
        type=user_path,
        metavar="FILE",
        help="a model.safetensors, a checkpoint, or a name from `dm3d weights`",
    )
    parser.add_argument("--out", type=user_path, metavar="DIR", help="where to write metrics.json, tables and pictures")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier test's results in --out")
    parser.add_argument("--votes", type=int, metavar="N", help="also score the mean logits of N augmented copies")
    parser.add_argument(
        "--corruptions", action="store_true", help="also score objects that are rotated, noisy and so on"
    )
    add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(
        arguments,
        test_votes=arguments.votes,
        test_corruptions=arguments.corruptions,
        weight=arguments.weights,
        save_path=arguments.out,
        overwrite=arguments.overwrite,
    )
    named_out = arguments.out or any(option.startswith("save_path=") for option in arguments.options)
    out = user_path(config.save_path) if named_out else None
    if out is not None:
        RunFolder(out).check_for_testing(config.get("overwrite", False))
    engine = choose_engine(arguments)
    if engine.cluster is not None:
        from ..host.launch import test_worker

        engine.cluster.launch(test_worker, config, str(engine), out)
    else:
        from ..training import standalone

        open_log(out and out / "test.log").info(engine)
        standalone.test(config, out)
