# The best classifier that we found for a CPU.
_base_ = ["modelnet40_small.py"]

save_path = "exp/modelnet40_plus_small"
epoch = 30
eval_interval = 15

model = dict(
    backbone=dict(depth=2, patch_size=16, num_points=512, drop_path=0.0, frequencies=4),
    head=dict(dropout=0.1),
)

augment = [
    dict(type="DM3DResample", count=512),
    dict(type="DM3DScale", low=2 / 3, high=3 / 2, per_axis=True),
    dict(type="DM3DShift", limit=0.2),
]
