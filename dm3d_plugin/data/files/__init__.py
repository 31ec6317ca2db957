"""Users' point-cloud and mesh files: finding, reading, sampling and writing them, without torch."""

from dm3d_plugin.data.files.arrays import cloud_from_array
from dm3d_plugin.data.files.checks import MAX_POINTS
from dm3d_plugin.data.files.cloud import UNLABELLED, Cloud
from dm3d_plugin.data.files.measured import measured_points
from dm3d_plugin.data.files.parts import source_files
from dm3d_plugin.data.files.reading import SUFFIXES, find_clouds, is_result, read_cloud
from dm3d_plugin.data.files.surface import model_points
from dm3d_plugin.data.files.units import Unit
from dm3d_plugin.data.files.writing import labelled_suffix, write_labelled

__all__ = [
    "MAX_POINTS",
    "SUFFIXES",
    "UNLABELLED",
    "Cloud",
    "Unit",
    "cloud_from_array",
    "find_clouds",
    "is_result",
    "labelled_suffix",
    "measured_points",
    "model_points",
    "read_cloud",
    "source_files",
    "write_labelled",
]
