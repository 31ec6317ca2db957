import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dm3d_plugin.data import cache
from dm3d_plugin.data.cache import CachedClouds
from dm3d_plugin.data.readers.shapenetpart import ShapeNetPart
from dm3d_plugin.errors import InputError

UNIT_SPHERE = [dict(type="DM3DUnitSphere")]


@pytest.fixture
def reads(monkeypatch):
    """The indices that the reader has been asked to parse."""
    indices, read = [], ShapeNetPart.read
    monkeypatch.setattr(ShapeNetPart, "read", lambda self, index: indices.append(index) or read(self, index))
    return indices


def test_files_are_parsed_once_and_nothing_is_written_beside_them(shapenetpart, reads):
    before = sorted(shapenetpart.rglob("*"))
    with ThreadPoolExecutor(3) as pool:
        opened = list(pool.map(lambda _: CachedClouds(ShapeNetPart(shapenetpart, "test")), range(3)))
    assert reads == list(range(6))
    assert sorted(shapenetpart.rglob("*")) == before
    rows = np.loadtxt(shapenetpart / "03797390/test1.txt")
    for clouds in opened:
        np.testing.assert_array_equal(clouds[4]["coord"], rows[:, :3].astype(np.float32))
        np.testing.assert_array_equal(clouds[4]["segment"], rows[:, 6])
        assert (clouds[4]["cls_token"].tolist(), clouds[4]["name"]) == ([11], "03797390/test1")


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(shapenetpart):
    path = shapenetpart / "02691156/train0.txt"
    old = CachedClouds(ShapeNetPart(shapenetpart))
    status = path.stat()
    path.write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = CachedClouds(ShapeNetPart(shapenetpart))
    np.testing.assert_array_equal(new[0]["coord"], old[0]["coord"][::-1])
    assert not old.folder.exists()


def test_other_preprocessing_has_its_own_entry(shapenetpart):
    raw, scaled = (CachedClouds(ShapeNetPart(shapenetpart), steps) for steps in ([], UNIT_SPHERE))
    assert np.linalg.norm(scaled[0]["coord"], axis=1).max() == pytest.approx(1)
    assert np.linalg.norm(raw[0]["coord"], axis=1).max() > 2


def test_a_truncated_entry_is_rebuilt(shapenetpart):
    first = CachedClouds(ShapeNetPart(shapenetpart))
    expected = first[3]["coord"]
    (first.folder / "coord.bin").write_bytes(b"1234")
    np.testing.assert_array_equal(CachedClouds(ShapeNetPart(shapenetpart))[3]["coord"], expected)


def test_transforms_cannot_alter_it_and_workers_do_not_copy_it(shapenetpart):
    clouds = CachedClouds(ShapeNetPart(shapenetpart))
    expected = clouds[0]["coord"].copy()
    clouds[0]["coord"][:] = 0
    pickled = pickle.dumps(clouds)
    assert len(pickled) < 1000
    np.testing.assert_array_equal(pickle.loads(pickled)[0]["coord"], expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_parsing_in_processes_and_chunks_gives_the_same_clouds_and_errors(shapenetpart, monkeypatch, tmp_path):
    serial = CachedClouds(ShapeNetPart(shapenetpart, "test"))
    monkeypatch.setenv("DM3D_CACHE", str(tmp_path / "parallel"))
    monkeypatch.setattr("dm3d_plugin.data.file_cache.BYTES_PER_WORKER", 1)
    monkeypatch.setattr(cache, "BYTES_AT_ONCE", 15_000)
    parallel = CachedClouds(ShapeNetPart(shapenetpart, "test"))
    for index in range(6):
        np.testing.assert_equal(parallel[index], serial[index])
    (shapenetpart / "03797390/test2.txt").write_text("")
    with pytest.raises(InputError, match=r"test2.txt holds no points\.$"):
        CachedClouds(ShapeNetPart(shapenetpart, "test"))
