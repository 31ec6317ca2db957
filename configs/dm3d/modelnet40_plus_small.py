# A classifier for a few minutes on a CPU: a pyramid before the blocks, trained with Muon.
_base_ = ["modelnet40.py"]

save_path = "exp/modelnet40_plus_small"
epoch = 12
eval_interval = 4
batch_size = 32
batch_size_val = 32
batch_size_test = 32
clip_grad = None
optimizer = dict(type="DM3DMuon", lr=8e-3)
scheduler = dict(type="DM3DWarmupLinear", warmup_epochs=0.5)
weight_averaging = 0.03

model = dict(
    backbone=dict(
        _delete_=True,
        type="DM3D-v1m1",
        in_channels=3,
        num_points=512,
        embedding=dict(type="pyramid", level_channels=(32, 64), depths=(1, 2, 1), neighbours=12),
        num_patches=32,
        channels=96,
        depth=2,
        alternate=True,
        radius=0.4,
        drop_path=0.0,
        block=dict(states=8, expansion=1, squeeze_channels=4, fusion=dict(type="gated", group_size=4)),
        frequencies=4,
        enc_mode=True,
        pool_channels=512,
    ),
    head=dict(hidden_channels=192, dropout=0.0),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, label_smoothing=0.2, ignore_index=-1)],
)

augment = [
    dict(type="DM3DResample", count=768),
    dict(type="DM3DScale", low=0.92, high=1.08, per_axis=True),
    dict(type="DM3DFlip"),
]

# The pyramid chooses its own points, whatever their order in the file.
whole = dict(transform=[dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")])
data = dict(train=whole, val=whole, test=whole)

del whole
