# Masked-autoencoder pre-training on ModelNet40's training shapes, without their labels.
_base_ = ["../modelnet40.py"]

save_path = "exp/pretrain/modelnet40"
task = "pretraining"
batch_size = 128
optimizer = dict(lr=1e-3)

model = dict(
    _delete_=True,
    type="DM3DMaskedAutoencoder",
    backbone=dict(
        type="DM3D-v1m1",
        in_channels=3,
        channels=384,
        depth=6,
        num_patches=64,
        patch_size=32,
        embed_channels=(128, 256, 512),
        drop_path=0.1,
    ),
    mask_ratio=0.6,
    decoder_depth=4,
)
