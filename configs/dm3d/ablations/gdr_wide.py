# Reordering by up to four places, in a window of 15.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/gdr_wide"

model = dict(backbone=dict(block=dict(reordering=dict(type="wide", reach=4))))
