import sys

import torch

from dm3d_plugin import doctor
from dm3d_plugin.cli import main
from dm3d_plugin.models import state_space
from tests.host.harness import in_pointcept, needs_pointcept, pointcept_root


def report(capsys, status):
    """Each finding's line, by its subject."""
    assert main(["doctor"]) == status
    return {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if line[0] != " "}


def test_what_is_missing_is_no_failure_and_what_is_broken_is(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "dm3d_plugin.host", None)
    lines = report(capsys, 0)
    assert lines["Pointcept"].startswith("missing") and lines["Check"].startswith("ok")
    assert torch.__version__ in lines["Versions"] and "DM3D_BACKEND=auto" in lines["Kernels"]

    def wrong_in_float32(u, *others, scan=state_space.projected_scan):
        return scan(u, *others) * (1 if u.dtype == torch.float64 else 2)

    monkeypatch.setattr(state_space, "projected_scan", wrong_in_float32)
    (tmp_path / "file").touch()
    monkeypatch.setenv("DM3D_CACHE", str(tmp_path / "file"))
    assert [subject for subject, line in report(capsys, 1).items() if line.startswith("broken")] == ["Check", "Cache"]


def test_kernels_that_cannot_run_get_the_reason_and_advice(monkeypatch):
    monkeypatch.setattr(doctor, "triton_obstacle", lambda device: "no C compiler")
    finding = doctor._kernels(torch.device("cuda"))
    assert finding.state == doctor.BROKEN and "no C compiler" in finding.text and finding.advice


@needs_pointcept
@in_pointcept
def test_pointcept_is_reported_with_its_release():
    finding = next(each for each in doctor.examine(torch.device("cpu")) if each.subject == "Pointcept")
    assert finding.state == doctor.OK and finding.text.startswith("v")
    assert finding.text.endswith(str(pointcept_root().resolve()))
