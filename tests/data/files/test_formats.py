import json
import os
import re
import struct
from pathlib import Path

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dm3d_plugin.data.files import checks, cloud_from_array, find_clouds, las, lines, read_cloud
from dm3d_plugin.errors import InputError

SQUARE = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n"
PLY_XYZ = "property float x\nproperty float y\nproperty float z\n"


@pytest.mark.parametrize("block_lines", [7, 1000])
def test_every_format_gives_the_same_cloud(any_file, truth, monkeypatch, block_lines):
    monkeypatch.setattr(lines, "BLOCK_LINES", block_lines)
    monkeypatch.setattr(las, "CHUNK_POINTS", block_lines)
    cloud = read_cloud(any_file.rename(any_file.with_suffix(any_file.suffix.upper())))
    assert cloud.coord.dtype == np.float64
    assert_allclose(cloud.coord, truth.coord, rtol=0, atol=1e-9)
    if any_file.suffix != ".stl":
        assert_array_equal(cloud.color, truth.color)
    if any_file.suffix in (".ply", ".off", ".obj"):
        assert_array_equal(cloud.faces, truth.faces)
    if any_file.suffix in (".ply", ".pcd", ".las", ".laz", ".npz"):
        assert_array_equal(cloud.labels(), truth.label)


def test_a_file_cut_anywhere_is_refused_by_name(any_file):
    whole = any_file.read_bytes()
    # Whole numbers at the very end of a text file are the one place where a cut leaves no trace.
    for size in [*range(0, len(whole) - 4, 13), len(whole) - 5]:
        any_file.write_bytes(whole[:size])
        with pytest.raises(InputError, match=re.escape(str(any_file))):
            read_cloud(any_file)


@pytest.mark.parametrize("content", [b"<html>Not found</html>\n", np.random.default_rng(0).bytes(3000), b"\n \n"])
def test_other_content_is_refused_by_name(any_file, content):
    any_file.write_bytes(content)
    with pytest.raises(InputError, match=re.escape(str(any_file))):
        read_cloud(any_file)


def test_the_limit_holds_in_every_format(any_file, monkeypatch):
    monkeypatch.setattr(checks, "MAX_POINTS", 29)
    with pytest.raises(InputError, match="the limit is 29"):
        read_cloud(any_file)


@pytest.mark.parametrize(
    "name, header",
    [
        ("a.ply", f"ply\nformat ascii 1.0\nelement vertex 200000000\n{PLY_XYZ}end_header\n"),
        ("a.pcd", "FIELDS x y z\nPOINTS 200000000\nDATA binary\n"),
        ("a.off", "OFF\n200000000 0 0\n"),
        ("a.pts", "200000000\n1 2 3\n"),
    ],
)
def test_the_limit_is_checked_from_the_header(save, name, header):
    with pytest.raises(InputError, match="the limit is 100,000,000"):
        read_cloud(save(name, header))


@pytest.mark.parametrize("name", ["text.ply", "text.pcd", "mesh.off", "mesh.obj", "text.stl", "cloud.pts"])
def test_text_formats_saved_on_windows(save, truth, name):
    text = save(name).read_text().replace("\n", " \r\n\r\n")
    text = re.sub(r"(\d)\.(\d{3})", r"\1,\g<2>0", text)
    assert_array_equal(read_cloud(save(name, "\ufeff" + text)).coord, truth.coord)


@pytest.mark.parametrize(
    "name, content",
    [
        ("modelnet.off", f"OFF4 1 0\n{SQUARE}4 0 1 2 3\n"),
        ("comments.off", f"# by hand\nOFF\n\n4 2 0 # counts\n{SQUARE}3 0 1 2 255 0 0\n3 0 2 3 0.5 0.5 0.5\n"),
        ("relative.obj", "v 0 0 0\nv 1 0 0\nv 1 1 0\nf -3 -2 -1\nv 0 1 0\nvt 0 0\nvn 0 0 1\nf 1/1/1 3//1 -1/1\n"),
        ("continued.obj", "v 0 0 0\nv 1 \\\n 0 0\nv 1 1 0\nv 0 1 0\nf 1 2 \\\r\n 3 \\\n 4\n"),
        ("slashes.obj", "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1/1/ 2/2/ 3/3/\nf 1/1/ 3/3/ 4/4/"),
        ("some-colour.obj", "v 0 0 0 1 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1 2 3 4\n"),
        (
            "flags-first.ply",
            f"ply\nformat ascii 1.0\ncomment 点云\nelement vertex 4\n{PLY_XYZ}element face 1\nproperty int flags\n"
            f"property list uchar int vertex_index\nend_header\n{SQUARE}9 4 0 1 2 3\n",
        ),
    ],
)
def test_spellings_of_a_square(save, name, content):
    cloud = read_cloud(save(name, content))
    assert cloud.coord.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]
    assert cloud.faces.tolist() == [[0, 1, 2], [0, 2, 3]]


def test_binary_ply_with_a_foreign_comment_and_polygons_of_two_sizes(save):
    header = f"ply\nformat binary_little_endian 1.0\ncomment Größe\nelement vertex 4\n{PLY_XYZ}element face 2\n"
    header += "property list int int vertex_indices\nend_header\n"
    body = np.arange(12, dtype="<f4").tobytes() + np.array([3, 3, 2, 1, 4, 0, 1, 2, 3], "<i4").tobytes()
    cloud = read_cloud(save("a.ply", header.encode() + body))
    assert_array_equal(cloud.coord.ravel(), np.arange(12))
    assert cloud.faces.tolist() == [[3, 2, 1], [0, 1, 2], [0, 2, 3]]


def test_old_pcd_keeps_missing_points_and_every_digit(save):
    header = "VERSION .5\nFIELDS x y z _\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n"
    cloud = read_cloud(save("a.pcd", header + "nan nan nan 0\n5648349.895035 2 3 0\n"))
    assert cloud.finite.tolist() == [False, True]
    assert cloud.coord[1, 0] == 5648349.895035
    assert list(cloud.fields) == ["x", "y", "z"]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.off", f"OFF\n4 1 0\n{SQUARE}3 0 1 4\n", "a face uses a vertex"),
        ("a.off", f"OFF\n3 0 0\n{SQUARE}", "line 6: the file goes on"),
        ("a.obj", "v 0 0 0\nv 1 x 0\n", "line 2: value 2 is not a number"),
        ("a.obj", "v 0 0 0\nv 1 0", "line 2: .*truncated"),
        ("a.obj", "v 0 0 0\nf 1/1/1 1/1/1 1/", "line 2: .*truncated"),
        ("a.xyz", "nan nan nan\n", "none of its 1 points"),
        ("a.ply", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.ply", "", "empty"),
        ("a.e57", "1 2 3", "extension"),
    ],
)
def test_errors_name_the_cause(save, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_cloud(save(name, content))


@pytest.mark.parametrize("name", ["binary.pcd", "little.ply", "binary.stl"])
def test_undeclared_data_is_not_passed_over(save, name):
    whole = save(name).read_bytes()
    with pytest.raises(InputError, match="declares"):
        read_cloud(save(name, whole + whole[-100:]))


def test_a_damaged_las_header_is_refused(save):
    whole = save("cloud.las").read_bytes()
    with pytest.raises(InputError, match="header records"):
        read_cloud(save("cloud.las", whole[:103] + b"\x7f" + whole[104:]))


def test_pickles_are_never_loaded(tmp_path, truth):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "a.npz", points=truth.coord, notes=np.array([Trap()]))
    with pytest.raises(InputError, match="pickled"):
        read_cloud(tmp_path / "a.npy")
    assert_array_equal(read_cloud(tmp_path / "a.npz").coord, truth.coord)
    assert not (tmp_path / "unpickled").exists()


def test_array_shapes(tmp_path):
    points = np.random.default_rng(0).normal(size=(50, 3))
    for array in (points, points.T, points[None], np.rec.fromarrays(points.T, names="x,y,z")):
        assert_array_equal(cloud_from_array(array).coord, points)
    for array in (points[:, :2], np.stack([points, points]), points.ravel()):
        with pytest.raises(InputError, match="shape"):
            cloud_from_array(array)
    np.savez(tmp_path / "axes.npz", x=points[:, 0], y=points[:, 1], z=points[:, 2])
    assert_array_equal(read_cloud(tmp_path / "axes.npz").coord, points)
    np.savez(tmp_path / "two.npz", a=points, b=points)
    with pytest.raises(InputError, match="unclear which array"):
        read_cloud(tmp_path / "two.npz")


def test_find_clouds(tmp_path):
    wanted = [tmp_path / name for name in ["a/B.PLY", "a/deep/c.laz", "b.xyz"]]
    others = ["a/._B.PLY", ".cache/d.ply", "__MACOSX/e.ply", "README.txt", "pictures/f.png"]
    for path in [*wanted, *(tmp_path / name for name in others)]:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    missing = tmp_path / "missing.ply"
    assert find_clouds([missing, tmp_path / "b.xyz", tmp_path]) == [*wanted, missing]
    with pytest.raises(InputError, match="missing.ply: it cannot be read"):
        read_cloud(missing)
    with pytest.raises(InputError, match="no point-cloud files"):
        find_clouds([tmp_path / "pictures"])


@pytest.mark.skipif("DM3D_FORMAT_SAMPLES" not in os.environ, reason="DM3D_FORMAT_SAMPLES names no folder of samples")
def test_files_from_other_programs():
    folder = Path(os.environ["DM3D_FORMAT_SAMPLES"])
    for sample in json.loads((folder / "expected.json").read_text()):
        cloud = read_cloud(folder / sample["file"])
        coord = cloud.coord[cloud.finite]
        assert (len(cloud), len(coord)) == (sample["points"], sample["finite"]), sample["file"]
        assert_allclose([coord.min(0), coord.max(0)], [sample["min"], sample["max"]], 1e-7, err_msg=sample["file"])
        if "triangles" in sample:
            assert len(cloud.faces) == sample["triangles"]


def test_a_laz_that_claims_too_many_points_is_refused_from_its_first_chunk(save, monkeypatch):
    whole, asked = bytearray(save("cloud.laz").read_bytes()), []
    whole[247:255] = (90_000_000).to_bytes(8, "little")
    read_points = laspy.LasReader.read_points
    monkeypatch.setattr(laspy.LasReader, "read_points", lambda self, n: asked.append(n) or read_points(self, n))
    with pytest.raises(InputError, match="truncated"):
        read_cloud(save("cloud.laz", bytes(whole)))
    assert asked == [las.CHUNK_POINTS]


@pytest.mark.parametrize("sizes", [(3, 3, 3), (4, 3, 5), (3, 4, 3)])
def test_binary_ply_with_a_bool_and_lists_of_any_length(save, sizes):
    header = f"ply\nformat binary_big_endian 1.0\nelement vertex 5\n{PLY_XYZ}property bool seen\nelement face 3\n"
    header += "property list uchar short vertex_indices\nproperty bool flat\nend_header\n"
    vertices = b"".join(struct.pack(">3f?", row, 0, 0, row % 2) for row in range(5))
    faces = b"".join(struct.pack(f">B{size}h?", size, *range(size), True) for size in sizes)
    cloud = read_cloud(save("a.ply", header.encode() + vertices + faces))
    assert cloud.labels("seen").tolist() == [0, 1, 0, 1, 0]
    assert cloud.faces.tolist() == [[0, corner - 1, corner] for size in sizes for corner in range(2, size)]


@pytest.mark.parametrize("top, dtype, odd", [(1, "f4", 1.5), (255, "u2", 256), (255, "f8", 7e4), (65535, "u2", 0)])
def test_one_odd_value_does_not_change_the_other_colours(truth, top, dtype, odd):
    channels = (truth.color * (top / 255)).astype(dtype)
    channels[0, 0] = odd
    records = np.rec.fromarrays([*truth.coord.T, *channels.T], names="x,y,z,red,green,blue")
    assert_array_equal(cloud_from_array(records).color[1:], truth.color[1:])
