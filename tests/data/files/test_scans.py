"""Units, points that are no measurements, and scenes of several files."""

from dataclasses import replace

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from numpy.testing import assert_allclose, assert_array_equal

from dm3d_plugin.data.files import Cloud, find_clouds, measured, measured_points, read_cloud, source_files
from dm3d_plugin.errors import InputError

FOOT, SURVEY_FOOT = 0.3048, 1200 / 3937
SITE = np.random.default_rng(0).uniform(0, (30, 30, 3), (3000, 3))


def save_las(path, coord, record=None, step=1e-4, **fields):
    las = laspy.create(point_format=6)
    las.header.offsets, las.header.scales = np.floor(coord[0]), (step, step, 1e-4)
    las.vlrs.extend([record] if record else [])
    las.x, las.y, las.z = coord.T
    for name, values in fields.items():
        las[name] = values
    las.write(path)
    return read_cloud(path)


def wkt(code, version="WKT1_GDAL"):
    return WktCoordinateSystemVlr(pyproj.CRS(code).to_wkt(version))


def geo_keys(keys):
    record = GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(id=key, count=1, value_offset=value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    return record


@pytest.mark.parametrize(
    "record, horizontal, vertical",
    [
        (None, 1, 1),
        (WktCoordinateSystemVlr("damaged"), 1, 1),
        (wkt("EPSG:2154"), 1, 1),
        (wkt("EPSG:2263"), SURVEY_FOOT, SURVEY_FOOT),
        (wkt("EPSG:2263+5703"), SURVEY_FOOT, 1),
        (wkt("EPSG:26918+6360", "WKT2_2019"), 1, SURVEY_FOOT),
        (WktCoordinateSystemVlr('LOCAL_CS["site",UNIT["foot",0.3048]]'), FOOT, FOOT),
        (geo_keys({1024: 1, 3072: 2994}), FOOT, FOOT),
        (geo_keys({1024: 1, 3072: 26918, 4099: 9002}), 1, FOOT),
        (geo_keys({1024: 1, 3072: 26918, 4096: 6360}), 1, SURVEY_FOOT),
        (geo_keys({1024: 1, 3072: 2263, 4096: 5703, 4099: 9003}), SURVEY_FOOT, SURVEY_FOOT),
        (geo_keys({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}), FOOT, FOOT),
        (geo_keys({4099: 9002}), 1, FOOT),
    ],
)
def test_a_las_files_units_are_converted(tmp_path, record, horizontal, vertical):
    stored = SITE / (horizontal, horizontal, vertical)
    cloud = save_las(tmp_path / "a.las", stored, record)
    assert_allclose(measured_points(cloud, 0.2).coord, SITE, atol=1e-4)
    assert_allclose(measured_points(cloud, 0.2, metres=False).coord, stored, atol=1e-4)


def test_degrees_are_projected_or_refused(tmp_path):
    east, north, up = SITE.T
    angles = pyproj.Geod(ellps="WGS84").fwd(
        0 * up + 5, 0 * up + 52, np.degrees(np.arctan2(east, north)), np.hypot(east, north)
    )
    degrees = np.column_stack([*angles[:2], up])
    projected = measured_points(save_las(tmp_path / "a.las", degrees, wkt("EPSG:4326"), 1e-8), 0.2).coord
    assert_allclose(projected - projected[0], SITE - SITE[0], atol=0.005)
    for record, step, cause in [(None, 1e-8, "seem to be degrees"), (wkt("EPSG:4326"), 1e-3, "rounded to 0.001")]:
        with pytest.raises(InputError, match=f"a.las: .*{cause}"):
            measured_points(save_las(tmp_path / "a.las", degrees, record, step), 0.2)
    with pytest.raises(InputError, match="geocentric"):
        measured_points(save_las(tmp_path / "a.las", SITE + 4e6, wkt("EPSG:4978")), 0.2)


def test_withheld_points_and_noise_are_left_out_unless_the_code_is_a_class(tmp_path):
    codes, withheld = np.resize([2, 7, 18, 2], len(SITE)), np.resize([0, 0, 0, 1], len(SITE))
    cloud = save_las(tmp_path / "a.las", SITE, classification=codes, withheld=withheld)
    assert_array_equal(measured_points(cloud, None).coord, cloud.coord[::4])
    assert set(measured_points(cloud, None, classes=[2, 7]).labels()) == {2, 7}
    assert 7 in measured_points(replace(cloud, source=tmp_path / "a.ply"), None).labels()
    with pytest.raises(InputError, match="all of its points are withheld"):
        measured_points(cloud.take(withheld == 1), None)


@pytest.mark.parametrize(
    "odd",
    [
        np.zeros((5000, 3)),
        [[15, 15, -20]],
        [[1e30, 0, 0], [np.nan, 1, 1]],
        SITE[:50] / 10 + (0, 0, 1000),
        SITE[:100] * (1, 1, 300) - (0, 0, 1000),
    ],
)
def test_piles_and_strays_are_left_out(odd, monkeypatch):
    monkeypatch.setattr(measured, "CHUNK_POINTS", 700)
    assert_array_equal(measured_points(Cloud(np.insert(SITE, 1000, odd, axis=0)), 0.2).coord, SITE)


def test_a_second_site_a_wire_and_a_sparse_scan_are_no_strays():
    wire = np.linspace((-100, 15, 20), (100, 15, 20), 100)
    for coord in (np.vstack([SITE, SITE[:500] + 5000]), np.vstack([SITE, wire, [[0, 0, 0]]]), SITE * 1000):
        assert len(measured_points(Cloud(coord), 0.2)) == len(coord)


def test_a_pointcept_folder_is_one_scene(tmp_path, truth):
    arrays = dict(coord=truth.coord, color=truth.color, segment=truth.label[:, None], strength=np.ones((30, 1)))
    for name, array in (arrays | {"pose": np.eye(4)}).items():
        np.save(tmp_path / name, array)
    assert find_clouds([tmp_path]) == [tmp_path / "coord.npy"] and len(source_files(tmp_path / "coord.npy")) == 5
    cloud = read_cloud(tmp_path)
    assert_array_equal(cloud.color, truth.color)
    assert_array_equal(cloud.labels(), truth.label)
    assert cloud.has_field("strength")
    np.save(tmp_path / "segment", truth.label[1:])
    with pytest.raises(InputError, match="30 points, but segment.npy has values for 29"):
        read_cloud(tmp_path)


@pytest.mark.parametrize("sweep, labels", [("velodyne/0.bin", "labels/0.label"), ("0.bin", "0.label")])
def test_a_kitti_sweep_comes_with_its_labels(tmp_path, truth, sweep, labels):
    sweep, labels = tmp_path / sweep, tmp_path / labels
    for folder in ("velodyne", "labels"):
        (tmp_path / folder).mkdir()
    np.c_[truth.coord, truth.label / 4].astype("<f4").tofile(sweep)
    (truth.label + 40 + (3 << 16)).astype("<u4").tofile(labels)
    (tmp_path / "poses.txt").write_text("1 0 0 0\n")
    (tmp_path / "weights.bin").write_bytes(np.random.default_rng(0).bytes(1600))
    assert find_clouds([tmp_path]) == [sweep] and source_files(sweep) == [sweep, labels]
    cloud = read_cloud(sweep)
    assert_array_equal(cloud.coord, truth.coord)
    assert_array_equal([cloud.labels() - 40, cloud.field("intensity") * 4], [truth.label] * 2)
    labels.write_bytes(labels.read_bytes()[:-4])
    with pytest.raises(InputError, match="0.label has values for 29"):
        read_cloud(sweep)
    np.c_[truth.coord, np.ones((30, 2))][:28].astype("<f4").tofile(tmp_path / "five.bin")
    with pytest.raises(InputError, match="not a LiDAR sweep"):
        read_cloud(tmp_path / "five.bin")
    assert_array_equal(read_cloud((tmp_path / "five.bin").rename(tmp_path / "a.pcd.bin")).coord, truth.coord[:28])


def test_a_semantic3d_scan_comes_with_its_labels(tmp_path, truth):
    np.savetxt(tmp_path / "a.txt", np.c_[truth.coord, truth.color[::-1, 0], truth.color], "%g")
    np.savetxt(tmp_path / "a.labels", truth.label, "%d")
    cloud = read_cloud(*find_clouds([tmp_path]))
    assert_array_equal(cloud.color, truth.color)
    assert_array_equal([cloud.labels(), cloud.field("intensity")], [truth.label, truth.color[::-1, 0]])
