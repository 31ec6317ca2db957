import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from dm3d_plugin.cli import main
from dm3d_plugin.errors import InputError
from dm3d_plugin.inspection.page import write_page
from dm3d_plugin.inspection.report import inspect
from dm3d_plugin.viz.deformation import draw_report
from tests.tiny_models import classifier, save, segmenter

COORD = np.random.default_rng(0).normal(size=(200, 3)) * [3, 2, 1]
MARKUP = "<b>$\\x$ & <!--"
OFF = dict(resampling="off", reordering="off", gain="off")


def with_offsets(offsets, **block):
    """A model that gives every token the same Δp and Δt."""
    model = classifier(block=block)
    layer = model.backbone.blocks[0].mixer.deformation.offsets.predict
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(offsets).atanh()
    return model


def test_the_report_holds_the_papers_quantities(device):
    model = with_offsets([0.1, -0.2, 0.99, 0.6]).to(device)
    [block] = inspect(model, COORD).blocks
    assert np.allclose(block.displacement, [0.1, -0.2, 0.99]) and np.allclose(block.shift, 0.6)
    strides = np.linalg.norm(np.diff(block.centres, axis=0), axis=1)
    assert np.allclose(block.gain, [1, *(1 + np.tanh(strides))], atol=1e-5)
    weights = np.exp(-((7 + 0.6 - np.arange(16)) ** 2) / (2 * 0.2**2))
    assert np.allclose(block.interaction[7], weights / weights.sum(), atol=1e-5)
    assert np.allclose(block.path[7], weights / weights.sum() @ block.centres, atol=1e-5)
    expected = dict(sigma_s=1, sigma_t=0.2, displacement_saturated=1 / 3, shift=0.6, shift_saturated=0, shift_spread=0)
    assert {name: block.statistics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("reordering", ["window", "wide", "global", "hard"])
def test_the_interaction_is_what_the_block_did_to_its_features(reordering):
    model, calls = classifier(block=dict(reordering=reordering)), []
    deformation = model.backbone.blocks[0].mixer.deformation
    deformation.offsets.predict.weight.data.normal_(std=30)
    deformation.reordering.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    [block] = inspect(model, COORD).blocks
    before, after = (each[1:].numpy() for each in calls[0])
    assert np.allclose(block.interaction @ before, after, atol=1e-5)


@pytest.mark.parametrize(
    "block, present",
    [
        (dict(paths=["forward"]), set()),
        (OFF, set()),
        (OFF | dict(resampling="nearest"), {"displacement"}),
        (OFF | dict(reordering="hard"), {"shift", "interaction"}),
        (OFF | dict(gain="continuity"), {"displacement", "gain"}),
    ],
)
def test_parts_that_are_off_are_left_out(block, present, tmp_path):
    report = inspect(classifier(block=block), COORD)
    names = "displacement", "shift", "interaction", "gain"
    assert {name for name in names if getattr(report.blocks[0], name) is not None} == present
    assert imread(draw_report(report, tmp_path / "picture.png")).std() > 0.02


def test_the_up_axis_and_the_position_do_not_change_the_report():
    lying = np.stack([COORD[:, 0], -COORD[:, 2], COORD[:, 1]], 1) * 10 + 1e6
    first, second = inspect(classifier(), COORD).blocks[0], inspect(classifier(), lying, up="z").blocks[0]
    assert np.allclose(first.centres, second.centres, atol=1e-5) and np.allclose(first.gain, second.gain, atol=1e-4)


def test_the_command_writes_both_files_and_replaces_nothing(tmp_path, capsys):
    np.savetxt(tmp_path / "mug.xyz", COORD)
    command = ["inspect", "--weights", save(segmenter(), tmp_path), str(tmp_path / "mug.xyz"), "--out", str(tmp_path)]
    (tmp_path / "mug_inspected.png").write_text("mine")
    assert main([*command, "--category", "mug"]) == 0
    assert "mug.xyz: Mug\n  Block 1: σ_s 1, σ_t 0.2" in capsys.readouterr().out
    assert (tmp_path / "mug_inspected.png").read_text() == "mine"
    assert (tmp_path / "mug_inspected_2.png").is_file() and (tmp_path / "mug_inspected_2.html").is_file()
    assert main([*command, "--category", "Sofa"]) == 1 and "Table, Mug" in capsys.readouterr().err
    (tmp_path / "mug.xyz").write_text("")
    assert main(command) == 1 and "mug.xyz" in capsys.readouterr().err


def test_a_scene_model_and_a_foreign_backbone_are_refused():
    scene, foreign = classifier(), classifier()
    scene.card.task = "semantic_segmentation"
    foreign.backbone = torch.nn.Identity().eval()
    for model, message in (scene, "Only models for objects"), (foreign, "no Deformable Mamba Block"):
        with pytest.raises(InputError, match=message):
            inspect(model, COORD)


@pytest.fixture
def report():
    return inspect(classifier(names=[MARKUP, MARKUP], depth=2), COORD)


def test_names_stay_text_and_the_page_stands_alone(report, tmp_path):
    draw_report(report, tmp_path / "picture.png")  # as mathtext, the name would raise
    page = write_page(report, tmp_path / "page.html").read_text(encoding="utf-8")
    assert MARKUP not in page and page.count(html.escape(MARKUP)) == 2
    assert "default-src 'none'" in page and not re.search(r"https?:|\bsrc=", page)
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert np.allclose(data["blocks"][1]["displacement"], report.blocks[1].displacement, atol=1e-4)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_draws_and_rotates_in_a_browser(report, tmp_path):
    page = write_page(report, tmp_path / "page.html")
    probe = """<script>
        const before = space.toDataURL();
        space.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowLeft"}));
        document.body.dataset.turned = space.toDataURL() !== before;
        buttons[1].click();
    </script>"""
    page.write_text(page.read_text(encoding="utf-8") + probe, encoding="utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, timeout=120, check=True).stdout.decode()
    assert 'data-turned="true"' in shown and f'<p id="summary">{report.blocks[1].summary}</p>' in shown
