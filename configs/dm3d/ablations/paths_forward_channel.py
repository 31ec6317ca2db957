# Without the deformable path.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/paths_forward_channel"

model = dict(backbone=dict(block=dict(paths=["forward", "channel"])))
