# Without the forward path.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/paths_channel_deformable"

model = dict(backbone=dict(block=dict(paths=["channel", "deformable"])))
