# Pointcept's PTv3 under our ShapeNetPart recipe and metric, for comparison. It needs Pointcept and a `peers` extra.
_base_ = ["shapenetpart.py"]

save_path = "exp/shapenetpart_ptv3"
enable_amp = False  # as in Pointcept's own config for objects

model = dict(
    backbone=dict(
        _delete_=True,
        type="DM3DVoxelAdapter",
        grid_size=0.01,
        num_categories=16,
        backbone=dict(
            type="PT-v3m1",
            in_channels=3 + 16,
            order=("z", "z-trans", "hilbert", "hilbert-trans"),
            enc_patch_size=(128,) * 5,  # with flash-attn, Pointcept uses 1024
            dec_patch_size=(128,) * 4,
            enable_flash=False,
            drop_path=0.3,
        ),
    ),
    head=dict(in_channels=64),
)
