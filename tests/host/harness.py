"""Runs tests against the real Pointcept, in other processes: importing it changes registries, and cpu_patch torch."""

import atexit
import functools
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import pytest

needs_pointcept = pytest.mark.skipif(
    not os.environ.get("POINTCEPT_ROOT") and find_spec("pointcept") is None,
    reason="Pointcept was not found: set POINTCEPT_ROOT to a clone of v1.7.0 or later",
)
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def pointcept_root():
    return Path(os.environ.get("POINTCEPT_ROOT") or Path(find_spec("pointcept").origin).parents[1])


def _start_host():
    os.environ.update(CPU_ONLY)
    import_module("tests.host.cpu_patch")
    import_module("dm3d_plugin.host")


@functools.cache
def _host_process():
    pool = ProcessPoolExecutor(1, get_context("spawn"), _start_host)
    atexit.register(pool.shutdown)
    return pool


def _call(module, name, arguments):
    return getattr(import_module(module), name).__wrapped__(**arguments)


def in_pointcept(test):
    """Run a test in a process, shared by all such tests, that has the plugin registered. Its fixtures must pickle."""

    @functools.wraps(test)
    def run(**arguments):
        return _host_process().submit(_call, test.__module__, test.__name__, arguments).result()

    return run


def run_patched(*arguments, ranks=1, status=0):
    """Run `dm3d ...` or a script through cpu_patch.py, in a new process."""
    command = [sys.executable, Path(__file__).with_name("cpu_patch.py"), *(["--ranks", ranks] if ranks > 1 else [])]
    words = [str(word) for word in (*command, *arguments)]
    process = subprocess.run(words, env=os.environ | CPU_ONLY, capture_output=True, text=True, timeout=600)
    assert process.returncode == status, process.stdout + process.stderr
    return process
