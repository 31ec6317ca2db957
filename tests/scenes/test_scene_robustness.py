import runpy
import sys

import numpy as np

from tests.experiments.shrinking import tiny_options
from tests.support import ROOT, dm3d, read_metrics


def test_the_tool_scores_a_run_on_changed_copies_of_its_scans(tmp_path, monkeypatch):
    options = tiny_options("semantic_kitti_small", tmp_path) | {"data.train.loop": 1}
    assert dm3d("train", "semantic_kitti_small", options, out=tmp_path / "run") == 0
    monkeypatch.setattr(sys, "path", [*sys.path])
    tool = runpy.run_path(str(ROOT / "tools" / "scene_robustness.py"))
    scores = tool["measure"](tmp_path / "run", rooms=True)
    assert len(scores) == 5 and abs(scores["unchanged"] - read_metrics(tmp_path / "run")["miou"]) < 0.01

    scan = {"coord": np.array([[0.0, 0, 0], [4, 1, 2]]), "segment": np.array([0, 1])}
    stacked = tool["upstairs"](scan)
    assert stacked["segment"].tolist() == [0, 1, -1, -1] and stacked["coord"][2:, 2].max() < 0
    np.testing.assert_allclose(tool["sloped"](scan)["coord"][:, 2], [-0.3, 2.3])
