"""Models of one block with random weights, as `load` would give them."""

import torch

from dm3d_plugin.models import build_model
from dm3d_plugin.models.weights import ModelCard, save_weights

SPHERE = dict(type="DM3DUnitSphere")
BACKBONE = dict(type="DM3D-v1m1", channels=12, depth=1, num_patches=16, patch_size=4, embed_channels=[4, 8, 8])


def _opened(config, *card):
    torch.manual_seed(0)
    model = build_model(config).eval()
    model.card = ModelCard(config, *card)
    return model


def classifier(steps=(SPHERE,), names=("a", "b", "c"), **backbone):
    head = dict(type="DM3DClsHead", num_classes=len(names), hidden_channels=32)
    config = dict(type="DM3DClassifier", backbone=BACKBONE | backbone, head=head)
    return _opened(config, [*steps, dict(type="DM3DCollect")], list(names))


def segmenter(normals=False, **others):
    decoder = dict(levels=[24], up_ratio=1, edge_channels=8)
    backbone = BACKBONE | dict(in_channels=3 + 3 * normals, num_points=32, num_categories=2, decoder=decoder) | others
    head = dict(type="DM3DPartHead", num_classes=4, hidden_channels=32)
    config = dict(type="DM3DPartSegmentor", backbone=backbone, head=head, category_parts=[[0, 1], [2, 3]])
    collect = dict(type="DM3DCollect", feat_keys=["coord", "normal"] if normals else [])
    return _opened(config, [SPHERE, collect], ["top", "legs", "cup", "handle"], ["Table", "Mug"])


def save(model, folder):
    path = folder / "model.safetensors"
    save_weights(path, model, model.card)
    return str(path)
