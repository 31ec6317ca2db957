"""The `dm3d` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

Those modules import torch only inside `run`, so that help and mistakes in the arguments come at once.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from .. import __version__
from ..errors import InputError, lacks_room
from .interrupts import interruptible

COMMANDS = (
    "train",
    "test",
    "config",
    "fewshot",
    "study",
    "predict",
    "inspect",
    "export",
    "weights",
    "benchmark",
    "doctor",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dm3d", description="DM3D: a deformable Mamba network for point clouds.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status. What users can mend is reported in one message."""
    arguments = build_parser().parse_args(argv)
    for stream in sys.stdout, sys.stderr:  # A file's name may be in another encoding than the terminal's.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    advice = " The last checkpoint is intact: continue with --resume." if "resume" in arguments else ""
    try:
        with interruptible():
            return arguments.run(arguments) or 0
    except (InputError, OSError) as error:
        print_error(f"There is no room to write: {error}.{advice}" if lacks_room(error) else str(error))
        return 1
    except KeyboardInterrupt:
        print_error(f"Interrupted.{advice}")
        return 130


def print_error(message: str) -> None:
    from rich.console import Console
    from rich.text import Text

    with suppress(OSError):  # it may lead to the disk that is full
        sys.stdout.flush()
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("Error: ", "bold red"), message))
