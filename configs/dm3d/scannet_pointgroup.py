# Instance segmentation on ScanNet with PointGroup, by PTv3's recipe. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(with_dm3d("scannet/insseg-pointgroup-v1m2-0-ptv3-base.py", save_path="exp/scannet_pointgroup"))
del with_dm3d
