# The small part segmenter on synthetic shapes. It needs no download, and its score says nothing about real data.
_base_ = ["shapenetpart_plus_small.py"]

save_path = "exp/demo"
epoch = 6
eval_interval = 3
batch_size = 8

parts = dict(Table=[0, 1], Lamp=[2, 3, 4], Rocket=[5, 6, 7], Mug=[8, 9])

model = dict(
    backbone=dict(num_categories=4),
    head=dict(num_classes=10),
    category_parts=list(parts.values()),
)

shapes = dict(
    type="DM3DSyntheticPartsDataset",
    points=1536,
    transform=[dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")],
)
data = dict(
    _delete_=True,
    description="synthetic shapes",
    num_classes=10,
    ignore_index=-1,
    names=["top", "legs", "foot", "pole", "shade", "body", "nose", "fins", "cup", "handle"],
    category_names=list(parts),
    category_parts=list(parts.values()),
    train=dict(shapes, split="train", count=192),
    val=dict(shapes, split="test", count=48),
    test=dict(shapes, split="test", count=48),
)

del parts, shapes
