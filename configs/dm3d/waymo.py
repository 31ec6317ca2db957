# Semantic segmentation on Waymo, by PTv3's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(with_dm3d("waymo/semseg-pt-v3m1-0-base.py", save_path="exp/waymo"))
del with_dm3d
