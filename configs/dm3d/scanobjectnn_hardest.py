# Classification on ScanObjectNN's PB-T50-RS (shifted, rotated and scaled crops), by the paper's recipe.
_base_ = ["scanobjectnn_objbg.py"]

save_path = "exp/scanobjectnn_hardest"
batch_size = 48

model = dict(backbone=dict(depth=8))

data = dict(
    description="ScanObjectNN PB-T50-RS",
    train=dict(type="DM3DScanObjectNNHardestDataset"),
    val=dict(type="DM3DScanObjectNNHardestDataset"),
    test=dict(type="DM3DScanObjectNNHardestDataset"),
)
