"""Users' own parts. tests/test_docs.py runs the page that shows an order and a mixer."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dm3d_plugin
from dm3d_plugin import build_model, extensions, ops
from dm3d_plugin.benchmark.counting import count_macs
from dm3d_plugin.building import choose
from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.readers.base import Reader
from dm3d_plugin.errors import InputError
from dm3d_plugin.models import Geometry
from dm3d_plugin.models.attention import AttentionMixer
from dm3d_plugin.models.reordering import Reordering
from tests.experiments.shrinking import tiny_options
from tests.support import ROOT, as_options, dm3d, read_metrics

OBJECTS = dict(type="DM3D-v1m1", channels=12, depth=2, num_patches=8, patch_size=4, embed_channels=(4, 4, 4))
OBJECTS["decoder"] = dict(type="query", hidden_channels=8)
SCENES = dict(type="DM3D-v1m2", in_channels=3, grid_size=0.1, stride=[2], enc_channels=[8, 8], enc_convs=[0, 0])
SCENES |= dict(enc_depths=[1, 1], dec_channels=[8], dec_convs=[0], dec_depths=[0])
TABLES = [
    "CURVES",
    "MIXERS",
    "BLOCKS",
    "FUSIONS",
    "RESAMPLINGS",
    "REORDERINGS",
    "DECODERS",
    "LOSSES",
    "AUGMENTATIONS",
    "READERS",
    "_added",
]


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = [(table, dict(table)) for table in (getattr(extensions, name) for name in TABLES)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
    sys.modules.pop("my_parts", None)


def batch_of(*sizes):
    coord = torch.rand(sum(sizes), 3, generator=torch.Generator().manual_seed(1))
    return {"coord": coord, "feat": coord, "offset": torch.tensor(sizes).cumsum(0)}


def orders_seen(config, batch):
    """The coordinates that each block scans, cloud by cloud."""
    model, seen = build_model(config).eval(), []
    for module in model.modules():
        if type(module).__name__ == "DeformableMambaBlock":
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    model(batch)
    return [[cloud[each.first :] for cloud in each.coord.split(list(each.packing.sizes))] for each in seen]


@pytest.mark.parametrize("backbone", [OBJECTS | {"grid_size": 0.001}, SCENES], ids=["objects", "scenes"])
def test_both_backbones_follow_a_list_of_registered_orders(backbone):
    dm3d_plugin.register_order("far_x")(lambda cells: (cells[:, 0] - 5) << 46)  # negative, and wider than a curve's
    first, second = orders_seen(backbone | {"order": ["far_x", "far_x-trans-reversed"]}, batch_of(40, 30))
    assert len(first) == len(second) == 2
    for along_x, back_along_y in zip(first, second, strict=True):
        slack = 1 if backbone is SCENES else 0.001  # one cell
        assert (along_x[:, 0].diff() > -slack).all() and (back_along_y[:, 1].diff() < slack).all()
        assert along_x[-1, 0] > along_x[0, 0] + slack and back_along_y[-1, 1] < back_along_y[0, 1] - slack


def test_tokens_return_from_another_order_to_their_own_rows():
    class Marking(nn.Module):
        def forward(self, x, geometry, position=None):
            return x + F.pad(geometry.coord.nan_to_num(7), (0, 9))

    dm3d_plugin.register_block("marking")(lambda: Marking())
    options = {"block": {"type": "marking"}, "depth": 4, "order": ["hilbert", "z", "z-trans"], "alternate": True}
    coord = torch.rand(16, 3)
    last = build_model(OBJECTS | options).encode(torch.zeros(16, 12), coord, ops.Packing.uniform(2, 8, "cpu"))[-1]
    torch.testing.assert_close(last[:, 1:, :3].flatten(0, 1), 4 * coord)
    assert (last[:, 0, :3] > 27).all()


def test_every_kind_of_part_takes_part_in_a_run(tmp_path):
    called = set()

    def module(kind, function, base=nn.Module):
        def forward(self, *arguments):
            called.add(kind)
            return function(*arguments)

        part = type(kind, (base,), {"__init__": lambda self: base.__init__(self), "forward": forward})
        getattr(dm3d_plugin, f"register_{kind}")("mine")(part)

    module("resampling", lambda f, displacement, geometry: f + displacement[:, :1])
    module("reordering", lambda f, shift, geometry: f * shift[:, None], Reordering)
    module("fusion", lambda scanned, gates, packing: scanned.sum(0)[:, :12])
    module("decoder", lambda features, centres, levels, points, skip: features[0].mean(0) + points.coord[:, :1])
    module("loss", F.cross_entropy)
    module("augmentation", lambda batch: batch)

    @dm3d_plugin.register_reader("MyClouds")
    class MyClouds(Reader):
        def __init__(self, count):
            self.names, self.settings = [str(index) for index in range(count)], {"count": count}

        def files(self):
            return []

        def read(self, index):
            called.add("reader")
            coord = np.random.default_rng(index).normal(size=(20, 3)).astype(np.float32)
            return {"coord": coord, "segment": (coord[:, 0] > 0).astype(np.int64)}

    split = dict(type="MyClouds", count=4, transform=[dict(type="DM3DCollect")])
    block = dict.fromkeys(["resampling", "reordering", "fusion"], "mine")
    backbone = OBJECTS | {"block": block, "decoder": {"type": "mine"}}
    config = dict(
        _base_=[str(ROOT / "configs/_base_/dm3d_runtime.py")],
        task="object_segmentation",
        epoch=1,
        model=dict(type="DM3DSegmentor", num_classes=2, backbone=backbone, criteria=[dict(type="mine")]),
        augment=[dict(type="mine")],
        data=dict(names=["left", "right"], num_classes=2, train=split, val=split, test=split),
    )
    (tmp_path / "mine.py").write_text("".join(f"{key} = {value!r}\n" for key, value in config.items()))
    assert dm3d("train", tmp_path / "mine.py", out=tmp_path / "run") == 0
    assert called == {"resampling", "reordering", "fusion", "decoder", "loss", "augmentation", "reader"}
    assert read_metrics(tmp_path / "run")["points"] == 80


def write_the_pages_modules():
    for text, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.S):
        Path(name).write_text(text)


def test_a_run_reopens_from_its_config_and_its_weights_alone_name_the_missing_part(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_pages_modules()
    own = {"custom_imports.imports": ["dm3d_plugin.host", "my_parts"], "model.backbone.order": "rows"}
    own["model.backbone.block.mixer"] = "gru"
    assert dm3d("train", "demo", tiny_options("demo", tmp_path) | own, out="run") == 0
    sizes = ["--points", "64", "--batch-size", "2", "--seconds", "0", "--only", "size", "--json", "costs.json"]
    program = f"""
import sys, dm3d_plugin
from dm3d_plugin.cli import main
sys.path.remove("")
try:
    dm3d_plugin.load("run/model.safetensors")
except ValueError as error:
    print(error, "my_parts" in sys.modules)
assert main(["benchmark", "run/config.py", *{sizes}]) == 0
print(type(dm3d_plugin.load("run/model.safetensors").backbone.blocks[0].mixer).__name__)
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert re.match("Unknown order 'rows'.*custom_imports.* False", lines[0]) and lines[-1] == "Recurrent"
    assert "error" not in Path("costs.json").read_text()


@pytest.mark.parametrize(
    ("imports", "message"),
    [(["absent_parts"], "absent_parts, which cannot be imported"), (["my/parts.py"], "no .py or path")],
)
def test_a_module_that_cannot_be_imported_is_named(imports, message):
    with pytest.raises(InputError, match=message):
        load_config("demo", {"custom_imports.imports": imports})


def test_bad_names_and_bad_keys_are_refused():
    for name, message in ("z", "exists already"), ("sampling", "exists"), ("a-b", "cannot name"), (len, "takes a name"):
        with pytest.raises(InputError, match=message):
            dm3d_plugin.register_order(name)(len)
    dm3d_plugin.register_order("floats")(lambda cells: cells[:, 0].float())
    with pytest.raises(InputError, match="one int64 key"):
        build_model(OBJECTS | {"order": "floats"})(batch_of(20))
    for backbone in OBJECTS, SCENES:
        for order in "peano", [], ["z", "z-reversed-trans"]:
            with pytest.raises(InputError, match="Unknown order"):
                build_model(backbone | {"order": order})


def test_advice_is_given_only_where_it_helps(tmp_path, monkeypatch, capsys):
    for host, advises in (None, True), (object(), False):
        monkeypatch.setitem(sys.modules, "dm3d_plugin.host", host)
        with pytest.raises(InputError) as error:
            choose({}, "PolyLR", "scheduler")
        assert ("--engine pointcept" in str(error.value)) == advises
    with pytest.raises(InputError, match="belong in a split's `transform`"):
        choose({}, "RandomScale", "augmentation")
    options = {"data.train.transform": [{"type": "DM3DRotate"}]}
    assert main(["train", "--config", "demo", "--engine", "standalone", "--out", str(tmp_path), *as_options(options)])
    assert "list it in `augment`" in capsys.readouterr().err


def test_attention_stays_within_clouds_and_patches_and_is_counted():
    sizes, mixer = [3, 9, 8], AttentionMixer(12, heads=3, patch_size=4)
    geometry, h = Geometry.search(torch.rand(20, 3), ops.Packing.from_sizes(sizes, "cpu")), torch.randn(20, 12)
    expected = []
    for patch in h.split([3, 4, 4, 1, 4, 4]):
        query, key, value = mixer.qkv(patch).view(-1, 3, 3, 4).permute(1, 2, 0, 3)
        expected.append(((query @ key.mT / 2).softmax(2) @ value).transpose(0, 1).flatten(1))
    torch.testing.assert_close(mixer(h, geometry), mixer.out_proj(torch.cat(expected)))
    mixer.forward = partial(mixer.forward, geometry=geometry)
    assert count_macs(mixer, h)["layers"] == 20 * 12 * (36 + 12) + 2 * 12 * (9 + 4 * 16 + 1)


@pytest.mark.parametrize("backbone", [OBJECTS, SCENES], ids=["objects", "scenes"])
def test_attention_trains_in_both_backbones(backbone):
    model = build_model(backbone | {"block": {"mixer": "attention"}})
    model(batch_of(40, 30)).square().sum().backward()
    mixers = [module for module in model.modules() if isinstance(module, AttentionMixer)]
    assert len(mixers) == 2 and all(mixer.qkv.weight.grad.any() for mixer in mixers)
