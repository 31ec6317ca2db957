# A small classifier that trains on a CPU.
_base_ = ["modelnet40.py"]

save_path = "exp/modelnet40_small"
epoch = 20
batch_size = 16
batch_size_val = 32
batch_size_test = 32
optimizer = dict(lr=3e-3)
scheduler = dict(warmup_epochs=1)

model = dict(
    backbone=dict(
        channels=48,
        depth=3,
        num_patches=64,
        patch_size=32,
        embed_channels=(16, 32, 64),
        block=dict(squeeze_channels=4),
    ),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, label_smoothing=0.2, ignore_index=-1)],
)
