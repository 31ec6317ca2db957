# Gaussian KNN Resampling in the place of DSR: the three centres nearest to the shifted one.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/dsr_gkr"

model = dict(backbone=dict(block=dict(resampling="nearest")))
