# Part segmentation on ShapeNetPart, by the paper's recipe.
_base_ = ["../_base_/dm3d_runtime.py"]

save_path = "exp/shapenetpart"
task = "part_segmentation"
batch_size = 40
batch_size_val = 32
batch_size_test = 32

parts = dict(
    Airplane=[0, 1, 2, 3],
    Bag=[4, 5],
    Cap=[6, 7],
    Car=[8, 9, 10, 11],
    Chair=[12, 13, 14, 15],
    Earphone=[16, 17, 18],
    Guitar=[19, 20, 21],
    Knife=[22, 23],
    Lamp=[24, 25, 26, 27],
    Laptop=[28, 29],
    Motorbike=[30, 31, 32, 33, 34, 35],
    Mug=[36, 37],
    Pistol=[38, 39, 40],
    Rocket=[41, 42, 43],
    Skateboard=[44, 45, 46],
    Table=[47, 48, 49],
)

model = dict(
    type="DM3DPartSegmentor",
    backbone=dict(
        type="DM3D-v1m1",
        in_channels=3,
        channels=384,
        depth=4,
        num_patches=128,
        patch_size=32,
        embed_channels=(128, 256, 512),
        drop_path=0.3,
        enc_mode=False,
        num_points=2048,
        decoder=dict(levels=(256, 512), up_ratio=4, edge_channels=512),
        num_categories=16,
    ),
    head=dict(type="DM3DPartHead", num_classes=50, hidden_channels=128),
    category_parts=list(parts.values()),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, label_smoothing=0.0, ignore_index=-1)],
)

augment = [
    dict(type="DM3DResample", count=2048, replace=True),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]

shapes = dict(
    type="DM3DShapeNetPartDataset",
    data_root="data/shapenetcore_partanno_segmentation_benchmark_v0_normal",
    transform=[dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")],
)
data = dict(
    description="ShapeNetPart",
    num_classes=50,
    ignore_index=-1,
    names=[f"{category}_{index}" for category, labels in parts.items() for index in range(len(labels))],
    category_names=list(parts),
    category_parts=list(parts.values()),
    train=dict(shapes, split=["train", "val"]),
    val=dict(shapes, split="test"),
    test=dict(shapes, split="test"),
)

del parts, shapes
