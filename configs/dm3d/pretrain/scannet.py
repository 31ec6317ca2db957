# Masked-autoencoder pre-training on ScanNet's training rooms, each scaled to the unit sphere.
_base_ = ["modelnet40.py"]

save_path = "exp/pretrain/scannet"

rooms = dict(type="DM3DScanNetDataset", data_root="data/scannet")
training = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1200), dict(type="DM3DCollect")]
testing = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1024), dict(type="DM3DCollect")]
data = dict(
    _delete_=True,
    description="ScanNet rooms",
    up="z",
    train=dict(rooms, split="train", transform=training),
    val=dict(rooms, split="val", transform=testing),
    test=dict(rooms, split="val", transform=testing),
)

del rooms, training, testing
