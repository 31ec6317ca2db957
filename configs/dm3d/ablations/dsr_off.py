# Without Deformable Spatial Resampling.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/dsr_off"

model = dict(backbone=dict(block=dict(resampling="off")))
