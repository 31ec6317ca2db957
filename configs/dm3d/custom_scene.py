# Label your own rooms, streets or sites. --data names a folder of scans that have a label for each point.
_base_ = ["scannet_small.py"]

save_path = "exp/custom_scene"
epoch = 50
eval_interval = 10
scheduler = dict(warmup_epochs=2)

# `dm3d` fills in the classes, the split and the model's input from these. docs/own-files.md explains them.
folder = dict(label=None, ignore=[], names={}, features=None, up="z", size=None, grid_size=None, start_from="aerial")
folder.update(val_fraction=0.2, split_seed=0)

model = dict(num_classes=2)

names = ["first", "second"]
scans = dict(type="DM3DLabelledScenesDataset", data_root=None, class_names=names, grid_size=0.04)
data = dict(
    description="your files",
    num_classes=2,
    names=names,
    train=dict(scans, split="train"),
    val=dict(scans, split="val"),
    test=dict(scans, split="test"),
)

del names, scans
