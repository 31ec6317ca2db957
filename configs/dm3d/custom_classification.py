# Classify your own objects. --data names a folder with a subfolder for each class.
_base_ = ["modelnet40_plus_small.py"]

save_path = "exp/custom_classification"
epoch = 100
eval_interval = 10
batch_size = 16
optimizer = dict(lr=4e-3)
scheduler = dict(warmup_epochs=5)

# `dm3d` fills in the classes, the split and the model's input from these. docs/own-files.md explains them.
folder = dict(features=None, up=None, rotation="up", val_fraction=0.2, split_seed=0, size=None, points=None)

model = dict(head=dict(num_classes=2, dropout=0.2))

# Unlike ModelNet's recipe, this keeps an object's proportions, which may be all that tells two classes apart.
augment = [
    dict(type="DM3DResample", count=768),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]

names = ["first", "second"]
shapes = dict(
    type="DM3DClassFoldersDataset",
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
