# Tokens in Z-order instead of Hilbert order.
_base_ = ["../modelnet40.py"]

save_path = "exp/ablations/order_z"

model = dict(backbone=dict(order="z"))
