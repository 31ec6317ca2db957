import pytest
import torch

from dm3d_plugin import build_model

BACKBONE = dict(type="DM3D-v1m1", channels=24, depth=3, num_patches=12, patch_size=4, embed_channels=(8, 8, 16))


@pytest.fixture
def tiny_config():
    def config(task="classifier", **backbone):
        if task == "classifier":
            head = dict(type="DM3DClsHead", num_classes=5, hidden_channels=16)
            return dict(type="DM3DClassifier", backbone=BACKBONE | backbone, head=head)
        decoder = dict(levels=(16, 24), up_ratio=2, edge_channels=8)
        return dict(
            type="DM3DPartSegmentor",
            backbone=BACKBONE | dict(decoder=decoder, num_categories=2, num_points=48) | backbone,
            head=dict(type="DM3DPartHead", num_classes=5, hidden_channels=16),
            category_parts=[[0, 1], [2, 3, 4]],
        )

    return config


@pytest.fixture
def tiny_model(tiny_config, device):
    def model(*task, **backbone):
        torch.manual_seed(0)
        return build_model(tiny_config(*task, **backbone)).to(device)

    return model


@pytest.fixture
def batch_of(device):
    def batch(clouds):
        """With labels for both tasks. Columns past the third are extra features."""
        feat, offset = torch.cat(clouds), torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
        labels = dict(category=offset % 5, cls_token=torch.ones_like(offset), segment=torch.arange(len(feat)) % 3 + 2)
        return {
            key: value.to(device) for key, value in dict(coord=feat[:, :3], feat=feat, offset=offset, **labels).items()
        }

    return batch
