"""Installs configs/ inside the package. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

configs = find_namespace_packages("configs", exclude=["*__pycache__"])
setup(
    packages=[
        *find_packages(include=["dm3d_plugin*"]),
        "dm3d_plugin.configs",
        *(f"dm3d_plugin.configs.{folder}" for folder in configs),
    ],
    package_dir={"dm3d_plugin": "dm3d_plugin", "dm3d_plugin.configs": "configs"},
)
