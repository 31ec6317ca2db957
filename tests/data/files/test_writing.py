import laspy
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_array_equal

from dm3d_plugin.data.files import Cloud, labelled_suffix, read_cloud, write_labelled
from dm3d_plugin.errors import InputError


def test_every_format_comes_back_with_its_labels(any_file, truth, tmp_path):
    cloud = read_cloud(any_file)
    out = tmp_path / f"out{labelled_suffix(cloud)}"
    field = write_labelled(out, cloud, truth.label[::-1], truth.color)
    written = read_cloud(out)
    assert_array_equal(written.coord, cloud.coord)
    assert_array_equal(written.faces, cloud.faces)
    assert_array_equal(written.labels(field), truth.label[::-1])


def test_ply_keeps_map_coordinates_and_missing_rows(tmp_path):
    coord = np.array([[665187.522077, 5648349.895035, 241.767693], [np.nan] * 3])
    write_labelled(tmp_path / "a.ply", Cloud(coord), np.uint8([7, 7]), np.uint8([[1, 2, 3], [4, 5, 6]]))
    vertices = trimesh.load(tmp_path / "a.ply", process=False).metadata["_ply_raw"]["vertex"]["data"]
    assert vertices.dtype.names == ("x", "y", "z", "red", "green", "blue", "label")
    assert vertices[0].tolist() == (*coord[0], 1, 2, 3, 7)
    assert np.isnan(vertices["x"][1]) and vertices["label"][1] == -1


@pytest.mark.parametrize("name", ["cloud.las", "cloud.laz"])
def test_las_keeps_its_header_crs_and_fields(save, truth, tmp_path, name):
    source, out = save(name), tmp_path / f"out-{name}"
    assert write_labelled(out, read_cloud(source), truth.label + 300, truth.color[::-1]) == "predicted_label"
    before, after = laspy.read(source), laspy.read(out)
    assert after.header.are_points_compressed == name.endswith("z")
    assert (after.header.version, after.point_format.id) == (before.header.version, before.point_format.id)
    assert_array_equal([after.header.scales, after.header.offsets], [before.header.scales, before.header.offsets])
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
