# Tokens in the order of farthest point sampling, with no curve.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/order_sampling"

model = dict(backbone=dict(order="sampling"))
