"""Runs tests against the real Pointcept, in other processes: importing it changes registries, and cpu_patch torch."""

import atexit
import functools
import os
import socket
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


def _start(modules):
    os.environ.update(CPU_ONLY)
    for module in modules:
        import_module(module)


@functools.cache
def _process(*modules):
    pool = ProcessPoolExecutor(1, get_context("spawn"), _start, (modules,))
    atexit.register(pool.shutdown)
    return pool


def _call(module, name, arguments):
    return getattr(import_module(module), name).__wrapped__(**arguments)


def _elsewhere(test, *modules):
    @functools.wraps(test)
    def run(**arguments):
        return _process(*modules).submit(_call, test.__module__, test.__name__, arguments).result()

    return run


def in_pointcept(test):
    """Run a test in a process, shared by all such tests, that has the plugin registered. Its fixtures must pickle."""
    return _elsewhere(test, "tests.host.cpu_patch")


def without_cuda(test):
    """The same, without Pointcept, for tests that fork."""
    return _elsewhere(test)


def start_patched(*arguments):
    """Start `dm3d ...` or a script through cpu_patch.py, in a new process."""
    words = [str(word) for word in (sys.executable, Path(__file__).with_name("cpu_patch.py"), *arguments)]
    return subprocess.Popen(words, env=os.environ | CPU_ONLY, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    """Wait for the process and for all that share its pipes, and return its standard error."""
    try:
        output, error = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output + error
    return error


def run_patched(*arguments, status=0):
    return finish(start_patched(*arguments), status)


def loopback_url():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"
