"""Small folders of users' files. The run in tests/fixtures/format-1 was trained on `write_lumps`: keep its output."""

import laspy
import numpy as np

MAP = np.array([2**19, 2**22, 2**8])


def write_csv(path, header, *columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    path.write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return path


def write_lumps(root, count=5, seed=0, kinds=(3, 70, 255)):
    """Two lumps, one above the other, told apart by `kind`. Every tenth point has the third kind. `label` is noise."""
    for index in range(count):
        rng, upper = np.random.RandomState(100 * seed + index), np.arange(80) % 2
        coord = (rng.uniform(-1, 1, (80, 3)) + np.outer(upper, (0, 4, 0))).round(4)
        kind = np.array(kinds)[np.where(np.arange(80) % 10, upper, 2)]
        columns = *coord.T, rng.randint(0, 200, 80), kind, rng.choice([3, 70], 80)
        write_csv(root / f"{index}.csv", "x,y,z,intensity,kind,label", *columns)
    return root


def terrain(seed, count=3000, size=(30, 30)):
    """Ground (2) with stripes of three heights of vegetation (3, 4 and 5), at map coordinates."""
    coord = np.round(np.random.default_rng(seed).uniform(0, (*size, 0.05), (count, 3)), 3)
    codes = 2 + (coord[:, 1] // 2 % 4).astype(int)
    coord[:, 2] += codes - 2
    return coord + MAP, codes


def write_las(path, coord, codes, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    las = laspy.create(point_format=6)
    las.header.offsets, las.header.scales = np.floor(coord.min(0)), (0.001,) * 3
    (las.x, las.y, las.z), las.classification = coord.T, codes
    for name, values in fields.items():
        las[name] = values
    las.write(path)
    return path
