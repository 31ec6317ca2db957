# A small part segmenter that trains on a CPU.
_base_ = ["shapenetpart.py"]

save_path = "exp/shapenetpart_small"
epoch = 18
eval_interval = 9
batch_size = 8
batch_size_val = 8
batch_size_test = 8
optimizer = dict(lr=3e-3)
scheduler = dict(warmup_epochs=1)

model = dict(
    backbone=dict(
        channels=48,
        num_patches=64,
        patch_size=16,
        embed_channels=(16, 32, 64),
        drop_path=0.1,
        num_points=512,
        decoder=dict(levels=(128, 256), up_ratio=2, edge_channels=64),
        block=dict(squeeze_channels=4),
    ),
    head=dict(hidden_channels=64),
)

augment = [
    dict(type="DM3DResample", count=512, replace=True),
    dict(type="DM3DScale", low=0.8, high=1.25),
    dict(type="DM3DShift", limit=0.1),
]
