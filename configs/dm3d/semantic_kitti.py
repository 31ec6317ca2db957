# Semantic segmentation on SemanticKITTI, by PTv2's recipe, since PTv3 has none. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(with_dm3d("semantic_kitti/semseg-pt-v2m2-0-base.py", save_path="exp/semantic_kitti"))
del with_dm3d
