# Few-shot classification with a small model that trains on a CPU.
_base_ = ["modelnet40_fewshot.py"]

save_path = "exp/modelnet40_fewshot_small"
epoch = 25
batch_size = 10
batch_size_val = 32
batch_size_test = 32
optimizer = dict(lr=3e-3)
scheduler = dict(warmup_epochs=2)

model = dict(
    backbone=dict(
        channels=48,
        depth=2,
        num_patches=32,
        patch_size=16,
        embed_channels=(16, 32, 64),
        drop_path=0.1,
        block=dict(squeeze_channels=4),
    ),
    head=dict(hidden_channels=128),
)
