# The scene recipe for a CPU, on a few ScanNet scans without normals. docs/scenes.md explains it.
_base_ = ["../_base_/dm3d_runtime.py"]

save_path = "exp/scannet_small"
task = "semantic_segmentation"
epoch = 500
eval_interval = 100
batch_size = 2
batch_size_val = 1
batch_size_test = 1
compile = False  # Crops change shape from step to step.
optimizer = dict(type="DM3DMuon", lr=8e-3, iterations=4)
scheduler = dict(type="DM3DWarmupLinear", warmup_epochs=20)

model = dict(
    type="DM3DSegmentor",
    num_classes=20,
    backbone=dict(
        type="DM3D-v1m2",
        layer="neighbour",
        in_channels=3,
        grid_size=0.06,
        heights="auto",
        stride=(2, 2, 2, 2),
        enc_channels=(32, 48, 64, 96, 128),
        enc_convs=(1, 1, 1, 2, 1),
        enc_depths=(0, 0, 0, 1, 1),
        dec_channels=(32, 48, 64, 96),
        dec_convs=(0, 0, 0, 0),
        dec_depths=(0, 0, 0, 0),
        drop_path=0.0,
        block=dict(states=8, expansion=1),
    ),
    criteria=[
        dict(type="CrossEntropyLoss", loss_weight=1.0, ignore_index=-1, balance=0.3),
        dict(type="LovaszLoss", mode="multiclass", loss_weight=1.0, ignore_index=-1),
    ],
)

augment = [
    dict(type="DM3DSceneCrop", count=6000, thinning=0.5),
    dict(type="DM3DRotate", axis="z"),
    dict(type="DM3DFlip"),
    dict(type="DM3DScale", low=0.85, high=1.15),
    dict(type="DM3DTerrain", probability=0.6),
    dict(type="DM3DColorJitter", brightness=0.3, tint=0.05),
    dict(type="DM3DColorDrop", probability=0.2),
    dict(type="DM3DStoreys", probability=0.4),
]


def scenes(split, scored):
    transform = [
        dict(type="DM3DCenterShift"),
        dict(type="DM3DNormalizeColor"),
        dict(type="DM3DGridSample", grid_size=0.04, return_inverse=scored),
        dict(type="DM3DCollect", feat_keys=["color"]),
    ]
    return dict(type="DM3DScanNetDataset", data_root="data/scannet", split=split, transform=transform)


data = dict(
    description="ScanNet scans",
    num_classes=20,
    ignore_index=-1,
    names=[
        "wall", "floor", "cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf", "picture",
        "counter", "desk", "curtain", "refrigerator", "shower curtain", "toilet", "sink", "bathtub", "otherfurniture",
    ],
    train=scenes("train", scored=False),
    val=scenes("val", scored=True),
    test=scenes("val", scored=True),
)  # fmt: skip

del scenes
