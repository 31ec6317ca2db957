# Masked-autoencoder pre-training on the training scans of ScanObjectNN's PB-T50-RS, without their labels.
_base_ = ["modelnet40.py"]

save_path = "exp/pretrain/scanobjectnn"

model = dict(backbone=dict(depth=8))

clouds = dict(type="DM3DScanObjectNNHardestDataset", data_root="data/scanobjectnn", subset="main_split")
training = [dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")]
testing = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1024), dict(type="DM3DCollect")]
data = dict(
    _delete_=True,
    description="ScanObjectNN PB-T50-RS",
    train=dict(clouds, split="train", transform=training),
    val=dict(clouds, split="test", transform=testing),
    test=dict(clouds, split="test", transform=testing),
)

del clouds, training, testing
