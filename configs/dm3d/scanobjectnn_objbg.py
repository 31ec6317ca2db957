# Classification on ScanObjectNN's OBJ-BG (objects with their background), by the paper's recipe.
_base_ = ["modelnet40.py"]

save_path = "exp/scanobjectnn_objbg"

model = dict(head=dict(num_classes=15))

augment = [dict(type="DM3DResample", count=2048), dict(type="DM3DRotate", axis="y")]

names = [
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door",
    "shelf", "table", "bed", "pillow", "sink", "sofa", "toilet",
]  # fmt: skip

scans = dict(
    type="DM3DScanObjectNNDataset",
    data_root="data/scanobjectnn",
    subset="main_split",
    class_names=names,
    transform=[dict(type="DM3DFarthestPoints", count=2048), dict(type="DM3DCollect")],
)
data = dict(
    _delete_=True,
    description="ScanObjectNN OBJ-BG",
    num_classes=15,
    ignore_index=-1,
    names=names,
    train=dict(scans, split="train"),
    val=dict(scans, split="test"),
    test=dict(scans, split="test"),
)

del names, scans
