"""Write a model as ONNX or for torch.export, from raw points to logits.

The file holds the preprocessing, takes one object or one tile of a scene, and runs without this package. It is
checked against the model on two clouds of other sizes than the traced one.
"""

import argparse
import sys

from ..errors import InputError
from .arguments import user_path
from .model import add_model, model_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--out", type=user_path, required=True, metavar="FILE", help="model.onnx or model.pt2")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--float64", action="store_true", help="take float64 coordinates, as map coordinates need")


def run(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / 'model.onnx'}.")
    if out.exists() and not arguments.overwrite:
        raise InputError(f"{out} exists already. Name a new file, or give --overwrite.")

    from ..export import export

    model = model_from(arguments)
    print("Exporting. This can take a minute or two.", file=sys.stderr)
    report = export(model, out, arguments.float64)
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    for role, tensors in ("Input", report.inputs), ("Output", report.output):
        for name, shape in tensors.items():
            print(f"  {role} {name}: {shape}")
    errors = " and ".join(f"{error:.0e} on {size:,} points" for size, error in report.errors.items())
    print(f"Checked in {report.runtime}: the logits differ from the model's by {errors}, as a fraction of the largest.")
