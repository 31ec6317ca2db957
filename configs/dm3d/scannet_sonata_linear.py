# A linear probe on ScanNet, of the weights from pretrain/scannet_sonata: give them with --weights. It needs Pointcept.
from dm3d_plugin.config.host_configs import with_dm3d

globals().update(
    with_dm3d(
        "sonata/semseg-sonata-v1m1-0a-scannet-lin.py",
        features=("color", "normal"),
        save_path="exp/scannet_sonata_linear",
        model=dict(type="DM3DSegmentor", backbone_out_channels=None),  # whose frozen backbone stays in evaluation mode
        param_dicts=None,
    )
)
del with_dm3d
