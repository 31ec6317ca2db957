"""The arguments of the subcommands that open trained weights."""

import argparse
from typing import TYPE_CHECKING

from ..errors import InputError
from ..training.options import load_config
from .arguments import user_path

if TYPE_CHECKING:
    from torch import nn


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=user_path, required=True, metavar="FILE", help="a run's model.safetensors")
    parser.add_argument("--config", help="for a .pth checkpoint: the config that it was trained with")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def model_from(arguments: argparse.Namespace) -> "nn.Module":
    import torch

    from ..models import load

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from None
    return load(arguments.weights, device, load_config(arguments.config).to_dict() if arguments.config else None)
