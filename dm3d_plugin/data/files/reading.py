"""Finding cloud files, and reading one whatever its format."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dm3d_plugin.data.files.arrays import read_npz
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.las import LAS_SUFFIXES, las_predicted, read_las
from dm3d_plugin.data.files.marks import marked_fields
from dm3d_plugin.data.files.meshes import read_obj, read_off, read_stl
from dm3d_plugin.data.files.parts import (
    COORD_FILE,
    SWEEP_FOLDER,
    is_sweep,
    read_arrays,
    read_sweep,
    read_table,
    source_files,
)
from dm3d_plugin.data.files.pcd import read_pcd
from dm3d_plugin.data.files.ply import read_ply
from dm3d_plugin.data.files.text import TEXT_SUFFIXES
from dm3d_plugin.errors import InputError

FORMATS: dict[str, Callable[[Path], Cloud]] = {
    ".ply": read_ply,
    ".pcd": read_pcd,
    **dict.fromkeys(LAS_SUFFIXES, read_las),
    ".off": read_off,
    ".obj": read_obj,
    ".stl": read_stl,
    ".npy": read_arrays,
    ".npz": read_npz,
    ".bin": read_sweep,
    **dict.fromkeys(TEXT_SUFFIXES, read_table),
}
SUFFIXES = tuple(FORMATS)
NOTES = ("readme", "license", "licence")  # the text files that lie beside data
KITTI_EXTRAS = ("voxels", "calib", "label_2")
RESULT_COLUMNS = ("file", "label", "probability", "points", "skipped")  # of a classifier's table of predictions


def read_cloud(path: str | os.PathLike[str], lean: bool = False) -> Cloud:
    """Read every point of a cloud or mesh. At least one has a position; otherwise `InputError` says why not.

    Args:
        path: a file, or a Pointcept scene's folder. Files that belong to it, such as its labels, are read too.
        lean: to save memory, leave out those of a LAS file's fields that no model reads.
    """
    path = Path(path)
    try:
        return _read(path / COORD_FILE if (path / COORD_FILE).is_file() else path, lean)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror or error}") from error
    except MemoryError as error:
        raise InputError(f"{path}: what it declares does not fit in memory") from error
    except OverflowError as error:
        raise InputError(f"{path}: it is damaged: it holds a count or an index that is too large") from error


def find_clouds(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The named files and the cloud files anywhere under the named folders, sorted, each once.

    A scene of several files is listed as the one that holds its coordinates.
    A named file is listed even if it is missing or of an unknown kind, so that `read_cloud` can say so in its turn.
    """
    found: list[Path] = []
    for path in map(Path, paths):
        inside = list(_walk(path, frozenset())) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path}: the folder holds no point-cloud files ({', '.join(SUFFIXES)})")
        found += inside
    return sorted({os.path.abspath(path): path for path in found}.values())


def is_result(path: Path) -> bool:
    """Whether `dm3d predict` wrote the file, judging by its header. One that cannot be read is no result."""
    if re.search(r"_features(_\d+)?\.npy$", path.name):  # That format has no room for a mark.
        return True
    suffix = path.suffix.lower()
    with suppress(InputError, OSError):
        if suffix in LAS_SUFFIXES and path.is_file():
            return bool(las_predicted(path))
        if suffix in (".ply", ".pcd", ".csv") and path.is_file():
            with path.open("rb") as stream:
                start = stream.read(1 << 14)
            return bool(marked_fields(start)) or start.startswith(",".join(RESULT_COLUMNS).encode())
    return False


def _read(path: Path, lean: bool) -> Cloud:
    size = path.stat().st_size
    if not path.is_file():
        raise InputError("it is a folder, not a file" if path.is_dir() else "it is not a regular file")
    if (reader := FORMATS.get(path.suffix.lower())) is None:
        raise InputError(f"its extension is not one of {', '.join(SUFFIXES)}")
    if size == 0:
        raise InputError("it is empty")
    with path.open("rb") as stream:
        if stream.read(24).startswith(b"version https://git-lfs"):
            raise InputError("it is a Git LFS pointer, not the data. Run `git lfs pull`")
    cloud = read_las(path, lean) if reader is read_las else reader(path)
    if len(cloud) == 0:
        raise InputError("it holds no points")
    if not cloud.finite.any():
        raise InputError(f"none of its {len(cloud):,} points has finite coordinates")
    faces = cloud.faces if cloud.faces is not None and len(cloud.faces) else None
    if faces is not None and not 0 <= faces.min() <= faces.max() < len(cloud):
        raise InputError(f"it is truncated or damaged: a face uses a vertex that is not among its {len(cloud):,}")
    return dataclasses.replace(cloud, faces=faces, source=path)


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Links to folders are followed, except back to an ancestor."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except OSError as error:
        raise InputError(f"{folder}: the folder cannot be read: {error.strerror}") from error
    if (folder / COORD_FILE).is_file():
        entries = [entry for entry in entries if entry.suffix != ".npy" or entry.name == COORD_FILE]
    if (folder / SWEEP_FOLDER).is_dir():  # A KITTI sequence also holds poses, calibrations and voxels.
        entries = [entry for entry in entries if entry.suffix != ".txt" and entry.name not in KITTI_EXTRAS]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, ancestors | {real})
        elif entry.suffix.lower() in FORMATS and entry.stem.lower() not in NOTES and not _is_other_bin(entry):
            yield entry


def _is_other_bin(path: Path) -> bool:
    if path.suffix.lower() != ".bin" or path.parent.name == SWEEP_FOLDER or len(source_files(path)) > 1:
        return False
    with suppress(OSError):
        return not (path.is_file() and is_sweep(path))
    return False
