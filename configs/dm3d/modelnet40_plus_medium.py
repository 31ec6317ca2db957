# The classifier for an hour or two on a CPU, or a few minutes on a GPU.
_base_ = ["modelnet40_plus_small.py"]

save_path = "exp/modelnet40_plus_medium"
epoch = 28
eval_interval = 2
optimizer = dict(lr=4e-3)
scheduler = dict(warmup_epochs=1)

model = dict(
    backbone=dict(
        num_points=1024,
        embedding=dict(level_channels=(48, 96), depths=(2, 2, 2), neighbours=16, drop_path=0.05),
        num_patches=64,
        channels=144,
        radius=0.3,
        drop_path=0.05,
    ),
    head=dict(hidden_channels=256, dropout=0.2),
)

augment = [
    dict(type="DM3DResample", count=1024),
    dict(type="DM3DScale", low=0.85, high=1.15, per_axis=True),
    dict(type="DM3DFlip"),
    dict(type="DM3DRotate", step=90, probability=0.4),  # The benchmark's shapes are aligned, and users' are not.
]
