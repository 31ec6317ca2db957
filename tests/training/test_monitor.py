import random

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from dm3d_plugin.models import load
from dm3d_plugin.training.monitor import Monitor
from dm3d_plugin.viz.scores import THUMBNAIL
from tests.host.harness import in_pointcept, needs_pointcept
from tests.scenes.data import HOST_SCENES, TINY_SCENE_BACKBONE
from tests.support import TINY_DEMO, dm3d
from tests.tiny_models import classifier


class Writer(dict):
    def add_scalar(self, tag, value, step, **options):
        self[tag] = value

    add_text = add_image = add_scalar


class RandomClouds:
    """Draws from every generator, as Pointcept's transforms do."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        coord = torch.rand(40 + index, 3) * random.random() + np.random.rand()
        labels = dict(category=torch.tensor([index]), segment=torch.full((len(coord),), index - 1))
        return dict(coord=coord, name=f"shape\n{index}", **labels)


class Foreign(nn.Linear):
    def forward(self, batch):
        return {"seg_logits": super().forward(batch["coord"]) + torch.rand(1, device=self.bias.device)}


def draws(seed=None):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed) if seed else ():
        set_seed(seed)
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_training_logs_at_its_milestones(tmp_path):
    assert dm3d("train", "demo", TINY_DEMO | dict(epoch=3, eval_interval=2), out=tmp_path) == 0
    events = EventAccumulator(str(tmp_path)).Reload()
    sigmas = events.Scalars("deformation/sigma_t/block_1")
    assert [event.step for event in sigmas] == [2, 3]
    trained = load(tmp_path / "model.safetensors").backbone.blocks[0].mixer.deformation
    assert np.isclose(sigmas[-1].value, trained.reordering.log_sigma.exp().item())
    assert sum(tag.startswith("deformation/") for tag in events.Tags()["scalars"]) == 8
    images = events.Images("predictions/truth_above_prediction")
    assert [(image.step, image.width, image.height) for image in images] == [
        (2, 5 * THUMBNAIL, 2 * THUMBNAIL),
        (3, 5 * THUMBNAIL, 2 * THUMBNAIL),
    ]


def test_nothing_is_disturbed(device):
    model, writer = classifier(names=["<i>a", "b", "c"]).to(device).train(), Writer()
    model.head.eval()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    draws(seed=1)
    expected = draws()
    draws(seed=1)
    Monitor(model, RandomClouds(), model.card.class_names, "y", held_out=True).write([writer], 1)
    assert draws() == expected
    assert model.backbone.training and not model.head.training
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert writer["predictions"].startswith("    shape 0: <i>a, predicted ") and writer["predictions"].count("\n") == 2


def test_models_without_deformation_get_predictions_alone(device):
    for model in classifier(block=dict(paths=["forward"])), Foreign(3, 2):
        writer = Writer()
        Monitor(model.to(device), RandomClouds(), [], "z", held_out=True).write([writer], 1)
        [(tag, value)] = writer.items()
        assert tag.startswith("predictions")
    unlabelled, labelled = value[:THUMBNAIL, :THUMBNAIL], value[:THUMBNAIL, THUMBNAIL:]
    assert (unlabelled == 128).all(2).any() and not (labelled == 128).all(2).any()


def test_training_samples_give_no_predictions():
    writer = Writer()
    Monitor(classifier(), RandomClouds(), [], "y", held_out=False).write([writer], 1)
    assert writer and all(tag.startswith("deformation/") for tag in writer)


@needs_pointcept
@in_pointcept
def test_pointcepts_engine_logs_a_scene_too(tmp_path):
    data, out = HOST_SCENES["scannet"](tmp_path / "data"), tmp_path / "run"
    options = {**TINY_SCENE_BACKBONE, "epoch": 2, "eval_interval": 2, "batch_size": 2, "num_worker": 0}
    options |= {"scheduler.pct_start": 0.6, "data.test.test_cfg.aug_transform": [[]]}
    assert dm3d("train", "scannet", options, engine="pointcept", data=data, out=out) == 0
    events = EventAccumulator(str(out)).Reload()
    assert [event.step for event in events.Scalars("deformation/displacement/block_1")] == [2]
    assert [image.height for image in events.Images("predictions/truth_above_prediction")] == [2 * THUMBNAIL]
