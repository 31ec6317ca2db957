# Semantic segmentation on S3DIS, by PTv3's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import pointcept_config

_base_ = [pointcept_config("s3dis/semseg-pt-v3m1-0-base.py"), "../_base_/dm3d_scenes.py"]
del pointcept_config

save_path = "exp/s3dis"
model = dict(backbone=dict(_delete_=True, type="DM3D-v1m2", in_channels=6, grid_size=0.02))

# The same recipe, on the mended classes that docs/scenes.md lists.
eval_epoch = 1
eval_interval = 30
enable_wandb = False
scheduler = dict(type="DM3DOneCycleLR", max_lr=None)
train = dict(type="DM3DTrainer")
test = dict(type="DM3DSemSegTester")
hooks = [
    dict(type="DM3DCheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="DM3DInformationWriter"),
    dict(type="DM3DSemSegEvaluator"),
    dict(type="DM3DCheckpointSaver"),
    dict(type="PreciseEvaluator", test_last=True),
]
