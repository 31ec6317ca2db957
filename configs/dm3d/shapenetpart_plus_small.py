# A part segmenter for a few minutes on a CPU: a pyramid around the blocks, trained with Muon.
_base_ = ["shapenetpart.py"]

save_path = "exp/shapenetpart_plus_small"
epoch = 6
eval_interval = 3
batch_size = 32
batch_size_val = 16
batch_size_test = 16
optimizer = dict(type="DM3DMuon", lr=8e-3)
scheduler = dict(type="DM3DWarmupLinear", warmup_epochs=0.3)
weight_averaging = 0.03
class_balance = 0.3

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
        enc_mode=False,
        decoder=dict(type="pyramid", hidden_channels=64),
        num_categories=16,
    ),
    head=dict(hidden_channels=64, dropout=0.0),
    mask_loss=True,
    part_loss=dict(lovasz_weight=1.0),
)

augment = [
    dict(type="DM3DResample", count=640),
    dict(type="DM3DScale", low=0.8, high=1.2, per_axis=True),
]

# ShapeNetPart's files only number the parts. These names are ours.
parts = dict(
    Airplane="body wing tail engine",
    Bag="handle body",
    Cap="crown peak",
    Car="roof hood wheel body",
    Chair="back seat leg arm",
    Earphone="cup headband other",
    Guitar="head neck body",
    Knife="blade handle",
    Lamp="base shade canopy pole",
    Laptop="keyboard screen",
    Motorbike="tank seat wheel handlebar light frame",
    Mug="handle body",
    Pistol="barrel grip trigger",
    Rocket="body fin nose",
    Skateboard="wheel deck truck",
    Table="top leg other",
)
data = dict(names=[f"{category}_{name}" for category, names in parts.items() for name in names.split()])

del parts
