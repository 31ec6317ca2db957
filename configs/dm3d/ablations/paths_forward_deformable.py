# Without the channel-flip path.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/paths_forward_deformable"

model = dict(backbone=dict(block=dict(paths=["forward", "deformable"])))
