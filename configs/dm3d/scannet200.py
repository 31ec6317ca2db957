# Semantic segmentation on ScanNet200, by PTv3's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(with_dm3d("scannet200/semseg-pt-v3m1-0-base.py", save_path="exp/scannet200"))
del with_dm3d
