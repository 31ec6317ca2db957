# The best part segmenter that we found for a CPU.
_base_ = ["shapenetpart_small.py"]

save_path = "exp/shapenetpart_plus_small"
epoch = 12
eval_interval = 12
optimizer = dict(lr=6e-3)

model = dict(
    backbone=dict(
        depth=2,
        drop_path=0.0,
        frequencies=4,
        alternate=True,
        decoder=dict(_delete_=True, type="query", hidden_channels=64),
    ),
    head=dict(dropout=0.0),
    mask_loss=True,
)

augment = [
    dict(type="DM3DResample", count=512),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]
