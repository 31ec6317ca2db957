# A small scene segmenter that trains on a CPU, on a few ScanNet scans without normals.
_base_ = ["../_base_/dm3d_runtime.py"]

save_path = "exp/scannet_small"
task = "semantic_segmentation"
epoch = 240
eval_interval = 40
batch_size = 2
batch_size_val = 1
batch_size_test = 1
clip_grad = 1.0
optimizer = dict(lr=4e-3, betas=(0.9, 0.95))
scheduler = dict(warmup_epochs=5)

model = dict(
    type="DM3DSegmentor",
    num_classes=20,
    backbone=dict(
        type="DM3D-v1m2",
        in_channels=4,
        grid_size=0.1,
        stride=(2, 2, 2),
        enc_channels=(16, 32, 48, 64),
        enc_convs=(1, 1, 1, 1),
        enc_depths=(0, 1, 1, 1),
        dec_channels=(24, 32, 48),
        dec_convs=(0, 1, 1),
        dec_depths=(0, 0, 1),
        drop_path=0.0,
        block=dict(states=4, expansion=1),
    ),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, ignore_index=-1)],
)

augment = [
    dict(type="DM3DCrop", count=5000),
    dict(type="DM3DRotate", axis="z"),
    dict(type="DM3DFlip"),
    dict(type="DM3DScale", low=0.9, high=1.1),
    dict(type="DM3DShift", limit=0.1),
    dict(type="DM3DColorJitter", brightness=0.25, tint=0.05),
]


def scenes(split, scored):
    transform = [
        dict(type="DM3DCenterShift"),
        dict(type="DM3DHeight"),
        dict(type="DM3DNormalizeColor"),
        dict(type="DM3DGridSample", grid_size=0.06, return_inverse=scored),
        dict(type="DM3DCollect", feat_keys=["color", "height"]),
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
