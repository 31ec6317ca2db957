"""Users' point-cloud and mesh files: finding, reading, sampling and writing them. NumPy only."""

from dm3d_plugin.data.files.arrays import cloud_from_array
from dm3d_plugin.data.files.checks import MAX_POINTS
from dm3d_plugin.data.files.cloud import UNLABELLED, Cloud
from dm3d_plugin.data.files.reading import SUFFIXES, find_clouds, read_cloud
from dm3d_plugin.data.files.surface import model_points
from dm3d_plugin.data.files.writing import labelled_suffix, write_labelled

__all__ = [
    "MAX_POINTS",
    "SUFFIXES",
    "UNLABELLED",
    "Cloud",
    "cloud_from_array",
    "find_clouds",
    "labelled_suffix",
    "model_points",
    "read_cloud",
    "write_labelled",
]
