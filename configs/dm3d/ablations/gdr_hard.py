# Reordering by sorting, which passes no gradient to the shifts.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/gdr_hard"

model = dict(backbone=dict(block=dict(reordering="hard")))
