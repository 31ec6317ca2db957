# Tri-Path Frequency Fusion, as in the paper's figure 3.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/fusion_frequency"

model = dict(backbone=dict(block=dict(fusion="frequency")))
