# The part segmenter for a few hours on a CPU, or a few minutes on a GPU.
_base_ = ["shapenetpart_plus_small.py"]

save_path = "exp/shapenetpart_plus_medium"
epoch = 50
eval_interval = 2
batch_size = 32
optimizer = dict(lr=6e-3)
scheduler = dict(warmup_epochs=1)

model = dict(
    backbone=dict(
        num_points=1024,
        embedding=dict(level_channels=(48, 96), depths=(2, 2, 2), neighbours=16, drop_path=0.1),
        num_patches=64,
        channels=144,
        radius=0.3,
        drop_path=0.1,
        decoder=dict(hidden_channels=96),
    ),
    head=dict(hidden_channels=96),
)

augment = [
    dict(type="DM3DResample", count=1280),
    dict(type="DM3DScale", low=0.8, high=1.2, per_axis=True),
]
