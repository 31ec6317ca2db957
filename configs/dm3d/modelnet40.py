# Classification on ModelNet40, by the paper's recipe.
_base_ = ["../_base_/dm3d_runtime.py"]

save_path = "exp/modelnet40"
task = "classification"
batch_size = 32
clip_grad = 10.0

model = dict(
    type="DM3DClassifier",
    backbone=dict(
        type="DM3D-v1m1",
        in_channels=3,
        channels=384,
        depth=6,
        num_patches=128,
        patch_size=32,
        embed_channels=(128, 256, 512),
        drop_path=0.1,
        enc_mode=True,
    ),
    head=dict(type="DM3DClsHead", num_classes=40, hidden_channels=256),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, label_smoothing=0.0, ignore_index=-1)],
)

augment = [
    dict(type="DM3DResample", count=1024),
    dict(type="DM3DScale", low=2 / 3, high=3 / 2, per_axis=True),
    dict(type="DM3DShift", limit=0.2),
]

names = [
    "airplane", "bathtub", "bed", "bench", "bookshelf", "bottle", "bowl", "car", "chair", "cone",
    "cup", "curtain", "desk", "door", "dresser", "flower_pot", "glass_box", "guitar", "keyboard", "lamp",
    "laptop", "mantel", "monitor", "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink",
    "sofa", "stairs", "stool", "table", "tent", "toilet", "tv_stand", "vase", "wardrobe", "xbox",
]  # fmt: skip

shapes = dict(type="DM3DModelNetDataset", data_root="data/modelnet40_normal_resampled", class_names=names)
training = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1200), dict(type="DM3DCollect")]
testing = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1024), dict(type="DM3DCollect")]
data = dict(
    description="ModelNet40",
    num_classes=40,
    ignore_index=-1,
    names=names,
    train=dict(shapes, split="train", transform=training),
    val=dict(shapes, split="test", transform=testing),
    test=dict(shapes, split="test", transform=testing),
)

del names, shapes, training, testing
