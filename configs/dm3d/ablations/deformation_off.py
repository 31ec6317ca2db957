# All three paths, with DSR, GDR and CASU off.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/deformation_off"

model = dict(backbone=dict(block=dict(resampling="off", reordering="off", gain="off")))
