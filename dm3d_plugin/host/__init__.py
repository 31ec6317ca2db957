"""The only code that imports Pointcept. Importing this package finds it, and registers all that DM3D adds to it.

Without Pointcept, the import raises ModuleNotFoundError.
"""

from .bootstrap import import_pointcept

POINTCEPT_ROOT = import_pointcept()

from . import block, datasets, hooks, registration, scenes, segmentor, tester, trainer, voxels  # noqa: E402, F401
