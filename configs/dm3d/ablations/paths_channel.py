# The channel-flip path alone.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/paths_channel"

model = dict(backbone=dict(block=dict(paths=["channel"], fusion="sum")))
