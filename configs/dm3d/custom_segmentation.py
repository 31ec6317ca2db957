# Label the points of your own objects. --data names a folder of files that have a label for each point.
_base_ = ["shapenetpart_plus_small.py"]

save_path = "exp/custom_segmentation"
task = "object_segmentation"
epoch = 100
eval_interval = 10
batch_size = 8
batch_size_val = 4
batch_size_test = 4
optimizer = dict(lr=4e-3)
class_balance = 0.0
scheduler = dict(warmup_epochs=5)

# `dm3d` fills in the classes, the split and the model's input from these. docs/own-files.md explains them.
folder = dict(label=None, ignore=[], names=None, features=None, up=None, rotation="up", size=None, points=None)
folder.update(val_fraction=0.2, split_seed=0)

model = dict(
    backbone=dict(num_categories=0, num_points=1024), head=dict(num_classes=2), category_parts=[], part_loss=None
)

augment = [
    dict(type="DM3DResample", count=1280),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]

names = ["first", "second"]
shapes = dict(
    type="DM3DLabelledObjectsDataset",
    data_root=None,
    class_names=names,
    transform=[dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")],
)
data = dict(
    _delete_=True,
    description="your files",
    num_classes=2,
    ignore_index=-1,
    names=names,
    train=dict(shapes, split="train"),
    val=dict(shapes, split="val"),
    test=dict(shapes, split="test"),
)

del names, shapes
