"""Arguments that several subcommands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.load import Config
from ..config.overrides import load_config, parse_options
from ..errors import InputError

if TYPE_CHECKING:
    import torch

CONFIG_HELP = "a config file, or the name of a shipped one (`dm3d config` lists them)"


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", "--config-file", required=True, help=CONFIG_HELP)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=user_path, metavar="DIR", help="the data set's folder")
    parser.add_argument(
        "--options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="settings to override, such as epoch=30 optimizer.lr=1e-3",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def device_from(arguments: argparse.Namespace) -> "torch.device":
    import torch

    name = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def config_from(arguments: argparse.Namespace, **flags: Any) -> Config:
    """The named config, overridden by --data, by those of `flags` that were given, and by --options."""
    given = {"data_root": arguments.data, **flags}
    options = {key: str(value) if isinstance(value, Path) else value for key, value in given.items() if value}
    return load_config(arguments.config, {**options, **parse_options(arguments.options)}, arguments.command == "test")
