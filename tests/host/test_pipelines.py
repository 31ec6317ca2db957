"""DM3D in PTv3's place in each of Pointcept's pipelines, and Pointcept's own configs on our trainer."""

import functools
import json
import math
import multiprocessing
import pickle
import re
import sys

import pytest
import torch

import dm3d_plugin
from dm3d_plugin.cli import main
from dm3d_plugin.config.host_configs import pointcept_config, with_dm3d
from dm3d_plugin.config.load import format_config
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.registry import unvetted_types
from dm3d_plugin.models.weights import read_checkpoint
from tests.host import stand_ins
from tests.host.harness import in_pointcept, needs_pointcept
from tests.host.pipelines import SEMANTIC, write_instances, write_structured3d
from tests.scenes.data import TINY_SCENE_BACKBONE, write_scannet
from tests.support import as_options, dm3d, read_metrics

pytestmark = needs_pointcept

BACKBONE = {key.removeprefix("model.backbone."): value for key, value in TINY_SCENE_BACKBONE.items()}
ENCODER = {key: value for key, value in TINY_SCENE_BACKBONE.items() if ".dec_" not in key}
RUN = {"epoch": 2, "batch_size": 2, "num_worker": 0, "seed": 0, "scheduler.pct_start": 0.5}
ONE_VIEW = {"data.test.test_cfg.aug_transform": [[]]}
HOST_RUN = RUN | {"epoch": 1, "num_worker": 1, "enable_amp": False, "scheduler.pct_start": 0.9}


def with_stand_ins(test):
    @functools.wraps(test)
    def run(**arguments):
        multiprocessing.set_start_method("fork", force=True)  # as in a process that was not itself spawned
        with pytest.MonkeyPatch.context() as patch:
            stand_ins.install(patch)
            patch.setitem(sys.modules, "clip", stand_ins.CLIP)
            test(**arguments)

    return in_pointcept(run)


def train(config, options, data, run, **flags):
    assert dm3d("train", config, options, engine="pointcept", data=data, out=run, **flags) == 0
    log = (run / "train.log").read_text()
    losses = [float(each) for each in re.findall(r"\bloss:? (\S+?),? ", log)]
    assert losses and all(map(math.isfinite, losses))
    return log


@pytest.mark.parametrize("name", SEMANTIC)
@in_pointcept
def test_semantic_segmentation(name, tmp_path):
    train(name, TINY_SCENE_BACKBONE | RUN | ONE_VIEW, SEMANTIC[name](tmp_path / "data"), tmp_path / "run")
    trained, voted = read_metrics(tmp_path / "run"), read_metrics(tmp_path / "run/test/model")
    assert trained["points"] == voted["points"] > 0
    assert dm3d_plugin.load(tmp_path / "run/model.safetensors").card.class_names == list(load_config(name).data.names)


@with_stand_ins
def test_pointgroup_starts_from_a_segmentors_safetensors_and_is_scored(tmp_path):
    data = write_instances(tmp_path / "data")
    train("scannet", TINY_SCENE_BACKBONE | RUN | ONE_VIEW, data, tmp_path / "first")
    weights, clusters = tmp_path / "first/model.safetensors", {"model.cluster_min_points": 5}
    log = train(
        "scannet_pointgroup", TINY_SCENE_BACKBONE | HOST_RUN | clusters, data, tmp_path / "run", weights=weights
    )
    assert re.search(r"stay random: bias_head\.\n", log) and log.count("mAP/AP50/AP25") == 2


@with_stand_ins
def test_point_prompt_training_gives_each_data_set_its_own_norms(tmp_path):
    other = {"data.train.datasets.0.data_root": str(write_structured3d(tmp_path / "other"))}
    options = TINY_SCENE_BACKBONE | HOST_RUN | ONE_VIEW | other
    roots = [each.data_root for each in load_config("scannet_ppt", {"data_root": "rooms"}).data.train.datasets]
    assert roots == ["data/structured3d", "rooms"]
    data = write_scannet(tmp_path / "data")
    assert dm3d("train", "scannet_ppt", HOST_RUN, engine="pointcept", data=data, out=tmp_path / "lost") == 1
    log = train("scannet_ppt", options, data, tmp_path / "run")
    assert log.count("Val result: mIoU/") == 2
    state = read_checkpoint(tmp_path / "run/model/model_last.pth")["state_dict"]
    biases = [value for name, value in state.items() if re.fullmatch(r"backbone\.norm\..*bias.*", name)]
    assert [bool(each.any()) for each in biases] == [True, True, False]  # S3DIS takes no part


def host_model(recipe):
    from pointcept.models import build_model
    from pointcept.utils.config import ConfigDict

    model = recipe["model"]
    width = model.get("backbone_out_channels") or model["decoder"]["in_channel"]
    model["backbone"] |= BACKBONE | {"dec_channels": [width]}
    return build_model(ConfigDict(model))


def room(prefix=""):
    coord = torch.rand(120, 3, generator=torch.Generator().manual_seed(0)) / 5
    keys = {"coord": coord, "origin_coord": coord, "color": coord, "normal": coord, "feat": coord.repeat(1, 2)}
    keys |= {"grid_coord": (coord / 0.02).int(), "offset": torch.tensor([60, 120])}
    return {prefix + key: value for key, value in keys.items()}


def assert_learns(model, batch):
    model(batch)["loss"].backward()
    gradients = [each.grad for each in model.backbone.parameters() if each.grad is not None]
    assert len(gradients) > 50 and all(each.isfinite().all() for each in gradients) and gradients[0].any()


@with_stand_ins
def test_prompts_from_class_names_msc_and_sgiformer_take_the_backbone():
    prompts = with_dm3d("scannet/semseg-pt-v3m1-1-ppt-extreme.py", model={"type": "DM3DPPT-v1m1"})
    assert_learns(host_model(prompts), room() | {"condition": ["ScanNet"], "segment": torch.arange(120) % 2})
    assert list(unvetted_types(prompts["model"] | {"criteria": []})) == ["DM3DPPT-v1m1"]
    assert_learns(host_model(with_dm3d("scannet/pretrain-msc-v1m1-0-spunet-base.py")), room("view1_") | room("view2_"))
    instances = with_dm3d("scannetpp/insseg-sgiformer-v1m1-0-ptv3-base.py")
    parts = torch.arange(120) % 60 // 30
    batch = room() | {"segment": parts + 10, "instance": parts, "superpoint": torch.arange(120) % 60 // 3}
    assert_learns(host_model(instances), batch | {"instance_centroid": batch["coord"]})


@with_stand_ins
def test_sonata_feeds_the_scene_model_and_its_linear_probe(tmp_path):
    data, weights = write_scannet(tmp_path / "data"), tmp_path / "sonata/model/model_last.pth"
    heads = {f"model.head_{key}": 16 for key in ("in_channels", "hidden_channels", "embed_channels", "num_prototypes")}
    views = {"model.up_cast_level": 1, "param_dicts": None, "scheduler.max_lr": 0.004}
    train("pretrain/scannet_sonata", ENCODER | HOST_RUN | heads | views, data, tmp_path / "sonata")
    log = train("scannet", TINY_SCENE_BACKBONE | RUN | ONE_VIEW, data, tmp_path / "tuned", weights=weights)
    random = re.search(r"stay random: (.*)\.\n", log)[1].split(", ")
    assert all(name.startswith(("backbone.up", "backbone.decoder", "seg_head")) for name in random)
    train("scannet_sonata_linear", ENCODER | RUN | ONE_VIEW, data, tmp_path / "probe", weights=weights)
    student, probe = read_checkpoint(weights)["state_dict"], dm3d_plugin.load(tmp_path / "probe/model.safetensors")
    assert all(torch.equal(student[f"student.backbone.{key}"], each) for key, each in probe.backbone.named_parameters())
    assert read_metrics(tmp_path / "probe")["samples"] == 3


def test_the_sonata_configs_sizes_fit_each_other_and_scannets():
    sonata, scannet = load_config("pretrain/scannet_sonata"), load_config("scannet")
    encoder, whole = (dm3d_plugin.build_model(each.model.backbone.to_dict()) for each in (sonata, scannet))
    shapes = {name: each.shape for name, each in whole.state_dict().items()}
    assert [name for name, each in encoder.state_dict().items() if shapes.get(name) != each.shape] == ["mask_token"]
    assert sonata.model.head_in_channels == sum(encoder.enc_channels[-1 - sonata.model.up_cast_level :])
    assert all(any(rule.keyword in name for name in shapes) for rule in sonata.param_dicts)
    assert sonata.data.train.split == "train"
    (rule,) = scannet.param_dicts
    for name in shapes:  # PTv3's "block" covers its stages' convolutions too
        assert (rule.keyword in name) == (".blocks." in name or ".convs." in name)


def test_the_small_sonata_encoder_is_scannet_smalls():
    sonata, whole = load_config("pretrain/scannet_sonata_small").model, load_config("scannet_small").model.backbone
    assert sonata.backbone == whole | {"enc_mode": True, "mask_token": True}
    assert sonata.head_in_channels == sum(whole.enc_channels[-1 - sonata.up_cast_level :])


def swapped_config(folder, relative, **keys):
    """One of Pointcept's configs, as a user changes it."""
    backbone = {"_delete_": True, "type": "DM3D-v1m2", **BACKBONE}
    keys = {"_base_": [pointcept_config(relative)], "model": {"backbone": backbone}, "enable_wandb": False} | keys
    (folder / "mine.py").write_text(format_config(keys | {"custom_imports": {"imports": ["dm3d_plugin.host"]}}))
    return folder / "mine.py"


@in_pointcept
def test_a_study_takes_pointcepts_config_and_its_own_tester_takes_the_weights(tmp_path):
    from pointcept.engines.defaults import default_config_parser, default_setup
    from pointcept.engines.test import TESTERS

    config = swapped_config(tmp_path, "scannet/semseg-pt-v3m1-0-base.py")
    data, options = write_scannet(tmp_path / "data"), {key: RUN[key] for key in RUN.keys() - {"seed"}} | ONE_VIEW
    flags = ["--engine", "pointcept", "--seeds", "0", "--data", str(data), "--out", str(tmp_path / "study")]
    assert main(["study", str(config), *flags, *as_options(options)]) == 0
    assert json.loads((tmp_path / "study/study.json").read_text())["recipes"][0]["epoch"] == 2
    run = tmp_path / "study/mine/seed0"
    groups = read_checkpoint(run / "model/model_last.pth")["optimizer"]["param_groups"]
    assert [group["max_lr"] for group in groups] == [0.006, 0.006, 0.0006, 0.0006]
    paths = {"weight": str(run / "model.safetensors"), "save_path": str(tmp_path / "test"), "num_worker": 1}
    cfg = default_setup(default_config_parser(str(config), paths | {"data.test.data_root": str(data)}))
    tested = TESTERS.build({"type": "SemSegTester", "cfg": cfg}).model
    assert torch.equal(tested.seg_head.weight, dm3d_plugin.load(paths["weight"]).seg_head.weight)


@in_pointcept
def test_our_trainer_takes_a_spunet_config_under_pointcepts_launcher(tmp_path):
    from pointcept.engines.defaults import default_config_parser, default_setup
    from pointcept.engines.train import TRAINERS

    config = swapped_config(tmp_path, "scannet/semseg-spunet-v1m1-4-ft.py", train={"type": "DM3DTrainer"}, weight=None)
    data = str(write_scannet(tmp_path / "data"))
    options = RUN | ONE_VIEW | {f"data.{split}.data_root": data for split in ("train", "val", "test")}
    cfg = default_config_parser(str(config), options | {"eval_epoch": 2, "save_path": str(tmp_path / "run")})
    TRAINERS.build({"type": cfg.train.type, "cfg": default_setup(cfg)}).train()
    assert dm3d_plugin.load(tmp_path / "run/model.safetensors").backbone.num_classes == 20
    assert read_metrics(tmp_path / "run/test/model")["samples"] == read_metrics(tmp_path / "run")["samples"] == 3


@in_pointcept
def test_safetensors_cannot_resume_pointcepts_trainer():
    from pointcept.engines.hooks.builder import HOOKS
    from pointcept.utils.config import ConfigDict

    loader = HOOKS.build({"type": "CheckpointLoader"})
    loader.trainer = ConfigDict(cfg={"resume": True, "weight": "model.safetensors"})
    with pytest.raises(InputError, match="holds no optimiser"):
        loader.before_train()


@in_pointcept
def test_a_registered_reader_and_loss_reach_pointcepts_registries(shapenetpart):
    from pointcept.datasets import build_dataset
    from pointcept.models.losses import build_criteria

    from dm3d_plugin.data.readers.shapenetpart import ShapeNetPart

    dm3d_plugin.register_reader("MyParts")(ShapeNetPart)
    dm3d_plugin.register_loss("MyLoss")(torch.nn.L1Loss)
    dataset = build_dataset({"type": "MyParts", "data_root": str(shapenetpart), "split": "test"})
    assert (pickle.loads(pickle.dumps(dataset))[5]["coord"] == dataset[5]["coord"]).all()
    assert build_criteria([{"type": "MyLoss"}])(torch.ones(2), torch.zeros(2)) == 1


@in_pointcept
def test_a_rank_imports_the_users_parts_by_receiving_the_config(tmp_path):
    from pointcept.utils.config import Config

    from dm3d_plugin.ops import CURVES

    (tmp_path / "rank_parts.py").write_text("import dm3d_plugin\ndm3d_plugin.register_order('of_a_rank')(len)\n")
    sent = multiprocessing.reduction.ForkingPickler.dumps(Config({"custom_imports": {"imports": ["rank_parts"]}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert "of_a_rank" not in CURVES
        pickle.loads(sent)
    assert CURVES.pop("of_a_rank") is len
