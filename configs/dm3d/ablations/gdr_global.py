# Reordering over all slots, as in the paper's equation 18.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/gdr_global"

model = dict(backbone=dict(block=dict(reordering="global")))
