"""Generates a chair, a table and a landscape in a folder, and labels them with the shipped weights.

python tools/demo.py --out DIR
"""

import argparse
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

import laspy
import numpy as np
import trimesh

from dm3d_plugin.cli import main

SIDE, POINTS_PER_SQUARE_METRE = 80, 12


def box(low: tuple[float, ...], high: tuple[float, ...]) -> trimesh.Trimesh:
    return trimesh.creation.box(bounds=[low, high]).subdivide_to_size(0.04)


def on_legs(width: float, depth: float, height: float) -> list[trimesh.Trimesh]:
    """A board on four legs, in metres, with z up."""
    legs = [box((x, y, 0), (x + 0.04, y + 0.04, height)) for x in (0, width - 0.04) for y in (0, depth - 0.04)]
    return [*legs, box((0, 0, height), (width, depth, height + 0.04))]


def chair() -> trimesh.Geometry:
    return trimesh.util.concatenate([*on_legs(0.45, 0.45, 0.42), box((0, 0, 0.46), (0.04, 0.45, 0.92))])


def table() -> trimesh.Geometry:
    return trimesh.util.concatenate(on_legs(1.4, 0.8, 0.7))


def landscape() -> laspy.LasData:
    """Hills, houses and trees, as an airborne scanner sees them."""
    random = np.random.default_rng(0)
    x, y = random.uniform(0, SIDE, (2, SIDE**2 * POINTS_PER_SQUARE_METRE))

    def ground(x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
        return 1.5 * np.sin(x / 15) + np.cos(y / 11) + 0.04 * x

    z = ground(x, y)
    for east, north in (18, 16), (42, 20), (64, 14), (24, 42):
        roof = (np.abs(x - east) < 7) & (np.abs(y - north) < 4.5)
        z[roof] = ground(east, north) + 7.5 - 0.6 * np.abs(y[roof] - north)
    for east, north, radius in random.uniform((8, 55, 2.5), (76, 76, 5), (18, 3)):
        reach = np.hypot(x - east, y - north) / radius
        leaves = (reach < 1) & (random.random(len(x)) < 0.75)  # The other pulses reach the ground.
        crown = radius * (2 + np.sqrt(1 - reach[leaves] ** 2)) - random.exponential(0.8, leaves.sum())
        z[leaves] = ground(east, north) + crown
    scan = laspy.create(point_format=6)
    scan.xyz = np.stack([x, y, z + random.normal(0, 0.02, len(z))], axis=1)
    return scan


def run(out: Path) -> int:
    out.mkdir(parents=True)
    chair().export(out / "chair.ply")
    table().export(out / "table.ply")
    landscape().write(out / "landscape.laz")
    furniture, results = [str(out / "chair.ply"), str(out / "table.ply")], ["--out", str(out)]
    return (
        main(["predict", "--weights", "modelnet40", *furniture])
        or main(["predict", "--weights", "shapenetpart", *furniture, *results])
        or main(["predict", "--weights", "aerial", str(out / "landscape.laz"), *results])
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists already")
    raise SystemExit(run(arguments.out))
