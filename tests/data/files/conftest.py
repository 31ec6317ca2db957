"""One small cloud, saved in every format: by the format's own library, or from its specification."""

import struct
from types import SimpleNamespace

import laspy
import numpy as np
import pypcd4
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

RANDOM = np.random.default_rng(0)
COORD = RANDOM.integers(-4000, 4000, (30, 3)) / 8  # exact in float32, in three decimals and in LAS
COLOR = RANDOM.integers(0, 256, (30, 3), dtype=np.uint8)
LABEL = RANDOM.integers(0, 5, 30, dtype=np.int32)
FACES = RANDOM.permutation(30).reshape(10, 3)


def rows(table, pattern):
    return "".join(pattern % tuple(row) + "\n" for row in table)


def save_ply(path, order=None):
    encoding = {None: "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    properties = ["float x", "float y", "float z", "uchar red", "uchar green", "uchar blue", "int label"]
    header = f"ply\nformat {encoding} 1.0\nelement vertex 30\n" + rows(zip(properties), "property %s")
    header += "element face 10\nproperty list uchar int vertex_indices\nend_header\n"
    if order is None:
        return path.write_text(header + rows(np.c_[COLORED, LABEL], XYZRGB + " %d") + rows(FACES, "3 %d %d %d"))
    vertices = [struct.pack(f"{order}3f3Bi", *a, *b, c) for a, b, c in zip(COORD, COLOR, LABEL, strict=True)]
    path.write_bytes(b"".join([header.encode(), *vertices, *(struct.pack(f"{order}B3i", 3, *each) for each in FACES)]))


def save_pcd(path, encoding):
    packed = (COLOR.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)).astype(np.uint32)
    rgb = packed if encoding == "ascii" else packed.view(np.float32)
    types = [np.float32] * 3 + [rgb.dtype.type, np.int32]
    cloud = pypcd4.PointCloud.from_points([*COORD.T, rgb, LABEL], ["x", "y", "z", "rgb", "label"], types)
    cloud.save(path, pypcd4.Encoding(encoding))


def save_las(path):
    header = laspy.LasHeader(version="1.4", point_format=7)
    header.scales, header.offsets = np.full(3, 0.001), np.array([100.0, 200.0, 0.0])
    header.add_extra_dim(laspy.ExtraBytesParams("label", "int32"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = COORD.T
    las.red, las.green, las.blue = COLOR.T.astype(np.uint16) * 257
    las.classification, las.label = LABEL + 1, LABEL
    las.evlrs = VLRList([WktCoordinateSystemVlr('LOCAL_CS["site"]')])
    las.write(path)


def save_binary_stl(path):
    triangles = np.zeros(10, [("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])
    triangles["corners"] = COORD.reshape(10, 9)
    path.write_bytes(b"solid, though binary".ljust(80) + (10).to_bytes(4, "little") + triangles.tobytes())


COLORED = np.column_stack([COORD, COLOR])
XYZRGB = "%.3f %.3f %.3f %d %d %d"
FACET = "facet normal 0 0 0\nouter loop\n" + "vertex %.3f %.3f %.3f\n" * 3 + "endloop\nendfacet"
OBJ = "# Vertices: 30\n# Faces: 10\n" + rows(COLORED, "v " + XYZRGB) + rows(FACES + 1, "f %d %d %d")
SAVERS = {
    "text.ply": save_ply,
    "little.ply": lambda path: save_ply(path, "<"),
    "big.ply": lambda path: save_ply(path, ">"),
    "text.pcd": lambda path: save_pcd(path, "ascii"),
    "binary.pcd": lambda path: save_pcd(path, "binary"),
    "compressed.pcd": lambda path: save_pcd(path, "binary_compressed"),
    "cloud.las": save_las,
    "cloud.laz": save_las,
    "mesh.off": lambda path: path.write_text("COFF\n30 10 0\n" + rows(COLORED, XYZRGB) + rows(FACES, "3 %d %d %d")),
    "mesh.obj": lambda path: path.write_text(OBJ),
    "text.stl": lambda path: path.write_text("solid a\n" + rows(COORD.reshape(10, 9), FACET) + "endsolid\n"),
    "binary.stl": save_binary_stl,
    "cloud.npy": lambda path: np.save(path, COLORED),
    "cloud.npz": lambda path: np.savez_compressed(path, coord=COORD, color=COLOR, label=LABEL),
    "cloud.pts": lambda path: path.write_text("30\n" + rows(COLORED, "%.3f %.3f %.3f 7 %d %d %d")),
}


@pytest.fixture
def truth():
    return SimpleNamespace(coord=COORD, color=COLOR, label=LABEL, faces=FACES)


@pytest.fixture
def save(tmp_path):
    """Save the given text or bytes under a name, or else the shared cloud in the format that the name stands for."""

    def save(name, content=None):
        path = tmp_path / name
        if content is None:
            SAVERS[name](path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture(params=SAVERS)
def any_file(request, save):
    return save(request.param)
