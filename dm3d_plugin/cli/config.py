"""Print a config as one flat file, or list the shipped ones.

Pointcept's own scripts run the flat file, and it is a good start for a config of your own.
"""

import argparse

from ..config.load import format_config, shipped_configs
from ..errors import InputError
from .arguments import CONFIG_HELP, add_overrides, config_from, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", help=CONFIG_HELP)
    add_overrides(parser)
    parser.add_argument("--out", type=user_path, metavar="FILE", help="write it to this new file instead")


def run(arguments: argparse.Namespace) -> None:
    if arguments.config is None:
        shipped = shipped_configs()
        width = max(map(len, shipped))
        for name, path in shipped.items():
            summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
            print(f"{name:<{width}}  {summary}")
        return
    text = format_config(config_from(arguments).to_dict())
    if arguments.out is None:
        print(text, end="")
    elif arguments.out.exists():
        raise InputError(f"{arguments.out} exists already. Name a new file.")
    else:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(text, encoding="utf-8")
