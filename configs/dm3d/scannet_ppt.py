# Point Prompt Training on Structured3D and ScanNet, by PTv3's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(with_dm3d("scannet/semseg-pt-v3m1-1-ppt-extreme.py", save_path="exp/scannet_ppt"))

# A linear head for each data set, in place of CLIP's embeddings of the class names.
model = {key: value for key, value in globals()["model"].items() if key not in ("template", "clip_model", "class_name")}
model.update(type="DM3DPPT-v1m2", num_classes=tuple(map(len, model.pop("valid_index"))))
del with_dm3d
