# The fixed-order Mamba baseline: the forward path alone, with nothing to fuse.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/mamba_baseline"

model = dict(backbone=dict(block=dict(paths=["forward"], fusion="sum")))
