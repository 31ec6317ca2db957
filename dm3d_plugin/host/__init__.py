"""The only code that imports Pointcept. Importing this package finds it, and registers all that DM3D adds to it.

Without Pointcept, the import raises ModuleNotFoundError.
"""

from .bootstrap import import_pointcept

POINTCEPT_ROOT = import_pointcept()

from . import block, datasets, hooks, prompts, registration, scenes, segmentor, tester, trainer, voxels, weights  # noqa: E402, F401
