# Masked-autoencoder pre-training on ShapeNetPart's training shapes, without their labels.
_base_ = ["modelnet40.py"]

save_path = "exp/pretrain/shapenetpart"

clouds = dict(type="DM3DShapeNetPartDataset", data_root="data/shapenetcore_partanno_segmentation_benchmark_v0_normal")
training = [dict(type="DM3DUnitSphere"), dict(type="DM3DCollect")]
testing = [dict(type="DM3DUnitSphere"), dict(type="DM3DFarthestPoints", count=1024), dict(type="DM3DCollect")]
data = dict(
    _delete_=True,
    description="ShapeNetPart",
    train=dict(clouds, split=["train", "val"], transform=training),
    val=dict(clouds, split="test", transform=testing),
    test=dict(clouds, split="test", transform=testing),
)

del clouds, training, testing
