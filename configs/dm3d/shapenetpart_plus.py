# The part segmenter for a GPU.
_base_ = ["shapenetpart_plus_medium.py"]

save_path = "exp/shapenetpart_plus"
epoch = 50
eval_interval = 10
optimizer = dict(lr=4e-3)

model = dict(
    backbone=dict(
        num_points=2048,
        embedding=dict(level_channels=(64, 128, 192), depths=(3, 3, 3, 2), drop_path=0.15),
        channels=256,
        decoder=dict(hidden_channels=192),
    ),
    head=dict(hidden_channels=128),
)

augment = [
    dict(type="DM3DResample", count=2304),
    dict(type="DM3DScale", low=0.8, high=1.2, per_axis=True),
]
