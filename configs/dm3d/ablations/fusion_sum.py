# The paths are added, without the Tri-Path Fusion.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/fusion_sum"

model = dict(backbone=dict(block=dict(fusion="sum")))
