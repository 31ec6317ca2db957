"""Check this installation: the device, the kernels, Pointcept and the optional packages.

It compares a small model's outputs and gradients with the plain definitions in float64, and takes real training steps.
The exit status is 1 if something is broken, and 0 if it is only missing.
"""

import argparse
import textwrap

from .arguments import add_device, device_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--config", help="only take training steps, with this config in place of the demo's")


def run(arguments: argparse.Namespace) -> int:
    from ..doctor import BROKEN, examine

    is_broken = False
    for finding in examine(device_from(arguments), arguments.config):
        print(f"{finding.state:<8} {finding.subject:<10} {finding.text}", flush=True)
        if finding.advice:
            print(textwrap.indent(finding.advice, " " * 20), flush=True)
        is_broken |= finding.state == BROKEN
    return int(is_broken)
