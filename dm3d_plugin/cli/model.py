"""The arguments of the subcommands that open trained weights."""

import argparse
from typing import TYPE_CHECKING

from ..config.overrides import load_config
from .arguments import add_device, device_from, user_path

if TYPE_CHECKING:
    from torch import nn


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        type=user_path,
        required=True,
        metavar="FILE",
        help="a run's model.safetensors, or a name from `dm3d weights`",
    )
    parser.add_argument(
        "--config", help="for a checkpoint of Pointcept's own trainer: the config that it was trained with"
    )
    add_device(parser)


def model_from(arguments: argparse.Namespace) -> "nn.Module":
    from ..models import load

    config = load_config(arguments.config).to_dict() if arguments.config else None
    return load(arguments.weights, device_from(arguments), config)
