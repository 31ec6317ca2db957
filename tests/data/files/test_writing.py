import re

import laspy
import numpy as np
import pypcd4
import pytest
import trimesh
from numpy.testing import assert_array_equal

from dm3d_plugin.data.files import Cloud, is_result, labelled_suffix, las, model_points, read_cloud, write_labelled
from dm3d_plugin.errors import InputError


def test_every_format_comes_back_whole_with_marked_labels(any_file, truth, tmp_path, monkeypatch):
    monkeypatch.setattr(las, "CHUNK_POINTS", 7)
    cloud, confidence = read_cloud(any_file), np.arange(30) / 50
    out = tmp_path / f"out{labelled_suffix(cloud)}"
    field = write_labelled(out, cloud, truth.label[::-1], truth.color[::-1], confidence)
    written = read_cloud(out)
    assert_array_equal(written.coord, cloud.coord)
    assert_array_equal(written.faces, cloud.faces)
    assert_array_equal(written.labels(field), truth.label[::-1])
    assert_array_equal(np.float32(written.field("confidence")), np.float32(confidence))
    assert_array_equal(written.color, truth.color[::-1] if cloud.color is None else cloud.color)
    assert (model_points(written).color is None) == (cloud.color is None)
    assert is_result(out) and not is_result(any_file) and not cloud.predicted
    assert {field, "confidence"} <= written.predicted
    if cloud.has_field("label"):
        assert_array_equal(written.labels(), truth.label)
    if out.suffix == any_file.suffix:
        for name, values in cloud.fields.items():
            assert_array_equal(written.fields[name], values)
        encoding = re.compile(rb"(format|DATA) (ascii|binary\w*)|LASF")
        assert encoding.search(out.read_bytes())[0] == encoding.search(any_file.read_bytes())[0]
    again = write_labelled(out.with_stem("again"), written, truth.label)
    assert read_cloud(out.with_stem("again")).predicted == {*written.predicted, again} and again != field


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_a_ply_keeps_its_comments_lists_and_other_elements(save, tmp_path, encoding):
    header = f"ply\nformat {encoding} 1.0\ncomment Größe\nelement camera 1\nproperty uchar lens\nelement vertex 2\n"
    header += "".join(f"property uchar {name}\n" for name in "xyz") + "property list uchar uchar views\n{}"
    header += "element edge 1\nproperty uchar first\nend_header\n"

    def content(header, *rows):
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
        return header.encode() + (text if encoding == "ascii" else b"".join(map(bytes, rows)))

    source = save("a.ply", content(header.format(""), [50], [1, 2, 3, 0], [4, 5, 6, 2, 8, 9], [1]))
    write_labelled(tmp_path / "b.ply", read_cloud(source), np.array([7, 11]))
    header = header.format("property int label\n").replace("comment", "comment dm3d predicted: label\ncomment")
    rest = [] if encoding == "ascii" else [0, 0, 0]
    expected = content(header, [50], [1, 2, 3, 0, 7, *rest], [4, 5, 6, 2, 8, 9, 11, *rest], [1])
    assert (tmp_path / "b.ply").read_bytes() == expected


def test_a_pcd_keeps_its_viewpoint_shape_and_descriptors(save, tmp_path):
    header = "FIELDS x y z h\nCOUNT 1 1 1 2\nWIDTH 1\nHEIGHT 2\nVIEWPOINT 1 2 3 0 1 0 0\nDATA ascii\n"
    write_labelled(
        tmp_path / "b.pcd", read_cloud(save("a.pcd", header + "1 2 3 4 5\nnan nan nan 6 7\n")), np.array([8, 9])
    )
    written = pypcd4.PointCloud.from_path(tmp_path / "b.pcd")
    assert (written.metadata.viewpoint, written.metadata.height) == ((1, 2, 3, 0, 1, 0, 0), 2)
    assert written.numpy()[:, 3:].tolist() == [[4, 5, 8], [6, 7, -1]]


def test_true_codes_win_over_predicted_labels_until_they_are_replaced(tmp_path):
    source = laspy.create(point_format=1)
    source.x, source.classification, source.withheld = np.arange(4.0), np.array([2, 7, 2, 1]), np.array([0, 0, 1, 0])
    source.write(tmp_path / "a.las")
    cloud, labels, confidence = read_cloud(tmp_path / "a.las"), np.array([6, -1, -1, 6]), np.array([0.9, 0, 0, 0])
    write_labelled(tmp_path / "b.laz", cloud, labels)
    assert read_cloud(tmp_path / "b.laz").labels().tolist() == [2, 7, 2, 1]
    write_labelled(tmp_path / "c.laz", cloud, labels, confidence=confidence, field="classification")
    delivered = read_cloud(tmp_path / "c.laz")
    assert delivered.labels().tolist() == [6, 7, 2, 1] and delivered.field("withheld").tolist() == [0, 0, 1, 0]
    assert delivered.label_field() in delivered.predicted
    resaved = laspy.read(tmp_path / "c.laz")
    resaved.vlrs[:] = [record for record in resaved.vlrs if record.user_id != "dm3d"]
    resaved.write(tmp_path / "c.laz")
    assert read_cloud(tmp_path / "c.laz").predicted == {"classification", "confidence"}
    for field, cause in [("classification", "codes up to 31"), ("Intensity", "which is kept"), ("a b", "a letter")]:
        with pytest.raises(InputError, match=cause):
            write_labelled(tmp_path / "d.laz", cloud, labels + 60, field=field)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.las", "b.laz", "c.laz"]


def test_ply_keeps_map_coordinates_and_missing_rows(tmp_path):
    coord = np.array([[665187.522077, 5648349.895035, 241.767693], [np.nan] * 3])
    write_labelled(tmp_path / "a.ply", Cloud(coord), np.uint8([7, 7]), np.uint8([[1, 2, 3], [4, 5, 6]]))
    vertices = trimesh.load(tmp_path / "a.ply", process=False).metadata["_ply_raw"]["vertex"]["data"]
    assert vertices.dtype.names == ("x", "y", "z", "red", "green", "blue", "label")
    assert vertices[0].tolist() == (*coord[0], 1, 2, 3, 7)
    assert np.isnan(vertices["x"][1]) and vertices["label"][1] == -1


@pytest.mark.parametrize("name, kept_bytes", [("cloud.las", 0), ("cloud.laz", 0), ("cloud.laz", 10_000)])
def test_las_keeps_its_header_crs_and_fields(save, truth, tmp_path, monkeypatch, name, kept_bytes):
    monkeypatch.setattr(las, "KEPT_BYTES", kept_bytes)
    source, out = save(name), tmp_path / f"out-{name}"
    source.write_bytes(source.read_bytes().replace(b"OTHER\0\0", "Société".encode("latin-1")))
    cloud = read_cloud(source, lean=True)
    assert bool(cloud.records) == bool(kept_bytes) and not cloud.has_field("gps_time")
    assert_array_equal(np.c_[cloud.coord, cloud.color], np.c_[read_cloud(source).coord, truth.color])
    assert write_labelled(out, cloud, truth.label + 300, truth.color[::-1]) == "predicted_label"
    before, after = laspy.read(source), laspy.read(out)
    assert after.header.are_points_compressed == name.endswith("z")
    assert (after.header.version, after.point_format.id) == (before.header.version, before.point_format.id)
    assert_array_equal([after.header.scales, after.header.offsets], [before.header.scales, before.header.offsets])
    assert after.header.system_identifier == before.header.system_identifier == "Société".encode("latin-1")
    assert after.evlrs[0].string == 'LOCAL_CS["site"]'
    for dimension in before.point_format.dimension_names:
        assert_array_equal(after[dimension], before[dimension])
    assert_array_equal(after.predicted_label, truth.label + 300)


def test_refusals_leave_the_input_alone(save, truth, tmp_path):
    source = save("little.ply")
    content, cloud = source.read_bytes(), read_cloud(source)
    (tmp_path / "link.ply").symlink_to(source)
    for name, cause in [("little.ply", "never overwritten"), ("link.ply", "never overwritten"), ("a.las", "as .ply")]:
        with pytest.raises(InputError, match=cause):
            write_labelled(tmp_path / name, cloud, truth.label, truth.color)
    with pytest.raises(ValueError, match="labels must be 30"):
        write_labelled(tmp_path / "a.ply", cloud, truth.label[1:], truth.color)
    assert source.read_bytes() == content
