"""Draw what the deformable scan does to a cloud, block by block.

Writes a PNG, and an HTML page that can be rotated and needs no network: the scan path, the displacements, the shifts
along the scan, GDR's token interaction and CASU's gain.
"""

import argparse
from pathlib import Path

from .arguments import user_path
from .model import add_model, model_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cloud", type=user_path, metavar="CLOUD", help="one object, in any format that predict reads")
    add_model(parser)
    parser.add_argument("--out", type=user_path, default=Path("inspection"), metavar="DIR", help="default: inspection")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results instead of numbering anew")
    parser.add_argument("--up", type=str.lower, choices=("x", "y", "z"), help="the file's up axis, if not the model's")
    parser.add_argument("--category", metavar="NAME", help="for parts: the shape's category (default: inferred)")


def run(arguments: argparse.Namespace) -> None:
    from ..inspection.page import write_page
    from ..inspection.report import inspect
    from ..prediction.outputs import OutputFolder
    from ..viz.deformation import draw_report

    report = inspect(model_from(arguments), arguments.cloud, arguments.up, arguments.category)
    folder = OutputFolder(arguments.out, [arguments.cloud], arguments.overwrite)
    picture, page = folder.claim(f"{folder.stems[arguments.cloud]}_inspected", ".png", ".html")
    print(report.title)
    for number, block in enumerate(report.blocks, 1):
        print(f"  Block {number}: {block.summary}")
    print(f"Wrote {draw_report(report, picture)} and {write_page(report, page)}")
