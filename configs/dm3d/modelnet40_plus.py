# The classifier for a GPU.
_base_ = ["modelnet40_plus_medium.py"]

save_path = "exp/modelnet40_plus"
epoch = 60
eval_interval = 10

model = dict(backbone=dict(embedding=dict(level_channels=(64, 128), depths=(3, 3, 3), drop_path=0.15), channels=256))
