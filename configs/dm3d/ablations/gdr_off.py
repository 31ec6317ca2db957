# Without Gaussian Differentiable Reordering.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/gdr_off"

model = dict(backbone=dict(block=dict(reordering="off")))
