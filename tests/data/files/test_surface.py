import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from dm3d_plugin.data.files import Cloud, model_points

TRIANGLE = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])


def test_a_mesh_is_sampled_by_area_with_its_attributes():
    coord = np.concatenate([TRIANGLE, 3 * TRIANGLE + [0, 0, 1], np.full((1, 3), np.nan)])
    color = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]] * 2 + [[0, 0, 0]])
    faces = np.array([[0, 1, 2], [3, 5, 4], [0, 1, 6]])
    mesh = Cloud(coord, color, fields={"label": np.arange(7)}, faces=faces)
    points = model_points(mesh, 20_000)
    small = points.coord[:, 2] < 0.5
    assert_allclose(small.mean(), 0.1, atol=0.01)
    assert_allclose(points.coord[~small].mean(axis=0), [1, 1, 1], atol=0.02)
    assert_allclose(points.color[small], 255 * points.coord[small], atol=0.51)
    assert_array_equal(points.normal[:, 2], np.where(small, 1, -1))
    assert_array_equal(points.labels() < 3, small)
    assert set(points.labels()[small & (points.coord[:, 0] > 0.5)]) == {1}
    assert_array_equal(model_points(mesh, 20_000).coord, points.coord)


def test_samples_do_not_depend_on_units_or_position():
    faces, shift = np.array([[0, 1, 2]]), np.array([665187.0, 5648349.0, 0])
    far = model_points(Cloud(TRIANGLE * 10 + shift, faces=faces), 50)
    assert_allclose((far.coord - shift) / 10, model_points(Cloud(TRIANGLE, faces=faces), 50).coord, atol=1e-8)


def test_a_cloud_or_a_mesh_without_area_gives_its_finite_points():
    coord = np.array([[0, 0, 0], [np.nan, 0, 0], [1, 1, 1]])
    for faces in (None, np.array([[0, 0, 2]])):
        points = model_points(Cloud(coord, fields={"label": np.arange(3)}, faces=faces))
        assert_array_equal(points.coord, coord[[0, 2]])
        assert points.labels().tolist() == [0, 2]
