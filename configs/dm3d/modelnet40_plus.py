# Classification on ModelNet40, with label smoothing and a short schedule. Not yet trained at this size.
_base_ = ["modelnet40.py"]

save_path = "exp/modelnet40_plus"
epoch = 90
eval_interval = 30
optimizer = dict(lr=1e-3)
scheduler = dict(warmup_epochs=2)

model = dict(
    backbone=dict(frequencies=4),
    criteria=[dict(type="CrossEntropyLoss", loss_weight=1.0, label_smoothing=0.2, ignore_index=-1)],
)
