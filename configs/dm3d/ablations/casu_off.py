# Without the Continuity-Aware State Update.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/casu_off"

model = dict(backbone=dict(block=dict(gain="off")))
