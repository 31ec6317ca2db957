"""Makes any config tiny, and gives it tiny data in its data set's layout."""

from dm3d_plugin.config.load import find_config, read_config
from tests.experiments.data import write_folds, write_own_files, write_scanobjectnn
from tests.scenes.data import CONFIG_WRITERS, TINY_SCENE_BACKBONE, write_nuscenes, write_s3dis, write_scannet
from tests.support import TINY_BACKBONE, TINY_DECODER, TINY_DEMO, TINY_PYRAMID, write_modelnet, write_shapenetpart

WRITERS = {
    "DM3DModelNetDataset": write_modelnet,
    "DM3DModelNetFewShotDataset": lambda root: write_folds(root, [(5, 10), (5, 20), (10, 10), (10, 20)], folds=1),
    "DM3DScanObjectNNDataset": write_scanobjectnn,
    "DM3DScanObjectNNHardestDataset": write_scanobjectnn,
    "DM3DShapeNetPartDataset": write_shapenetpart,
    "DM3DScanNetDataset": write_scannet,
    "ScanNetDataset": write_scannet,
    "S3DISDataset": write_s3dis,
    "NuScenesDataset": write_nuscenes,
    "DM3DClassFoldersDataset": write_own_files,
    "DM3DLabelledObjectsDataset": write_own_files,
    "DM3DLabelledScenesDataset": write_own_files,
}
TINY_PTV3 = dict(
    enc_depths=[1] * 5,
    enc_channels=[16] * 5,
    enc_num_head=[1] * 5,
    dec_depths=[1] * 4,
    dec_channels=[64, 16, 16, 16],
    dec_num_head=[1] * 4,
)


def tiny_options(name, data_folder):
    written = read_config(find_config(name))
    backbone, dataset = written["model"]["backbone"], written["data"]["train"]["type"]
    options = dict(TINY_DEMO)
    if dataset != "DM3DSyntheticPartsDataset":
        root = data_folder / (name if name in CONFIG_WRITERS else dataset)
        options = {"data_root": str(root if root.exists() else CONFIG_WRITERS.get(name, WRITERS[dataset])(root))}
    if "embedding" in backbone and backbone["type"] == "DM3D-v1m1":
        options |= TINY_PYRAMID
    elif backbone["type"] == "DM3D-v1m1":
        options |= TINY_BACKBONE | (TINY_DECODER if "levels" in backbone.get("decoder", ()) else {})
    elif backbone["type"] == "DM3D-v1m2":
        options |= TINY_SCENE_BACKBONE
    else:
        options |= {f"model.backbone.backbone.{key}": value for key, value in TINY_PTV3.items()}
    options |= {"augment.0.count": 32} if written["augment"] else {}
    return options | {"epoch": 1, "batch_size": 4, "num_worker": 0}
