"""Train several configs over several seeds, and compare their last epochs in a table and a plot.

The same command continues an interrupted study. With more seeds or configs, it trains only what is new.
"""

import argparse
from pathlib import Path

from ..errors import InputError
from .arguments import CONFIG_HELP, add_overrides, config_from, user_path
from .many_runs import add_sweep, run_sweeps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="also train each config with these settings, under this name; may be repeated",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N", help="(default: 0 1 2)")
    parser.add_argument("--out", type=user_path, default=Path("exp/study"), metavar="DIR", help="(default: exp/study)")
    add_overrides(parser)
    add_sweep(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..benchmark.costs import inference_costs
    from ..building import require_count
    from ..config.load import has_dm3d_trainer
    from ..experiments.study import Study
    from ..models import build_model
    from ..training.checks import check_settings

    for name, *settings in arguments.vary:
        if "=" in name or not settings:
            raise InputError(f"--vary takes a name and then one or more KEY=VALUE, not {[name, *settings]}.")
    recipes = []
    for source in arguments.configs:
        for name, *settings in [[""], *arguments.vary]:
            options = [*arguments.options, *settings]
            if taken := {"seed", "save_path"} & {option.partition("=")[0] for option in options}:
                raise InputError(f"The study sets {taken.pop()} itself. Use --seeds and --out.")
            varied = argparse.Namespace(**vars(arguments) | {"config": source, "options": options})
            config = config_from(varied, weight=arguments.weights, overwrite=arguments.overwrite)
            if config.get("train", {}).get("type") == "DefaultTrainer":  # ours writes the metrics.json
                varied.options = [*options, "train.type=DM3DTrainer"]
                config = config_from(varied, weight=arguments.weights, overwrite=arguments.overwrite)
            if not has_dm3d_trainer(config) or any(hook["type"] == "InsSegEvaluator" for hook in config.hooks):
                raise InputError(f"A study compares classifiers or segmentors on one data set, unlike {source}.")
            check_settings(config)
            if name and config.model.get("backbone", {}).get("type", "").startswith("DM3D"):
                build_model(config.model.backbone.to_dict())  # a mistyped variant is refused now, not hours from now
            base = source.removesuffix(".py") if not Path(source).is_file() else Path(source).stem
            recipes.append((f"{base}: {name}" if name else base, config))
    seeds = [require_count("A seed", seed, least=0) for seed in dict.fromkeys(arguments.seeds)]
    study = Study(arguments.out, recipes, seeds)
    written = f"Wrote study.md, study.tex, study.csv, study.json and study.png in {arguments.out}"
    run_sweeps(study.sweeps, arguments.out, arguments, lambda: f"Results:\n{study.report(inference_costs)}\n{written}")
