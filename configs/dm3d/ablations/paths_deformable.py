# The deformable path alone.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/paths_deformable"

model = dict(backbone=dict(block=dict(paths=["deformable"], fusion="sum")))
