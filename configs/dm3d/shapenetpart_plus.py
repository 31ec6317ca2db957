# Part segmentation on ShapeNetPart, with the changes that won at a small scale. Not yet trained at this size.
_base_ = ["shapenetpart.py"]

save_path = "exp/shapenetpart_plus"
epoch = 60
eval_interval = 20
optimizer = dict(lr=1e-3)
scheduler = dict(warmup_epochs=2)

model = dict(
    backbone=dict(
        drop_path=0.1,
        frequencies=4,
        alternate=True,
        decoder=dict(_delete_=True, type="query", hidden_channels=256),
    ),
    head=dict(dropout=0.0),
    mask_loss=True,
)

augment = [
    dict(type="DM3DResample", count=2048),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]
