import json
import runpy
import subprocess
import sys
import time
from unittest import mock

import pytest

from tests.support import ROOT

TOOL = ROOT / "tools/check_gpu.py"


@pytest.fixture(scope="module")
def tool():
    with mock.patch.object(sys, "path", [*sys.path]):
        return runpy.run_path(str(TOOL))


def test_every_stage_runs_and_a_failure_loses_nothing(shapenetpart, tmp_path):
    words = ["--tiny", "--data", shapenetpart, "--out", tmp_path / "out", "--presets", "no_such_config", "demo"]
    done = subprocess.run([sys.executable, TOOL, *words, "--time-factor", "10"], capture_output=True, text=True)
    text = (tmp_path / "out/report.json").read_text()
    jobs = {name: job for stage in json.loads(text)["stages"].values() for name, job in stage["jobs"].items()}
    assert done.returncode == 1 and str(tmp_path) not in text
    statuses = dict.fromkeys(["pytest", "demo", "steps", "shapenetpart", "scene"], "passed")
    assert {name: job["status"] for name, job in jobs.items()} == statuses | {"no_such_config": "failed"}, text
    assert "neither a .py file" in "".join(jobs["no_such_config"]["output"])
    assert jobs["steps"]["result"]["results"][0]["time_ms"]["median"] > 0
    assert jobs["shapenetpart"]["result"]["samples"] == 6


def test_a_job_is_stopped_at_its_limit(tool, tmp_path):
    job = tool["Job"]("endless", ["-c", "import time; time.sleep(600)"])
    assert tool["run_job"](job, tmp_path / "log", time.monotonic() + 0.1, None)["status"] == "out of time"


def test_a_fallback_or_a_low_score_fails_its_stage(tool):
    shortfall = tool["shortfall"]
    assert "CUDA graph" in shortfall({"results": [{"self_check": {"CUDA graph": "failed: ..."}}]}, tiny=False)
    assert "below 0.82" in shortfall({"instance_miou": 0.81}, tiny=False)
    assert shortfall({"results": [{"subject": "ptv3", "error": "spconv is absent"}]}, tiny=False) is None
    assert {"shapenetpart", "modelnet40", "shapenetpart_plus"} <= set(tool["distinct_presets"]())
