# Ground, vegetation and buildings in airborne LiDAR. --data names a folder of tiles that have LAS's standard classes.
_base_ = ["custom_scene.py"]

save_path = "exp/aerial"
frozen_statistics = 0.5  # Those of two crops can be far from those of all sites, which prediction uses.
folder = dict(
    names={2: "ground", 3: "vegetation", 4: "vegetation", 5: "vegetation", 6: "building"},
    ignore="others",
    features=[],  # Colour and intensity differ too much between flights.
    start_from=None,
)

# Sites differ in their slopes, and in the proportions of their buildings and trees.
augment = [
    dict(type="DM3DSceneCrop", count=6000, thinning=0.5),
    dict(type="DM3DRotate", axis="z"),
    dict(type="DM3DFlip"),
    dict(type="DM3DScale", low=0.7, high=1.3, per_axis=True),
    dict(type="DM3DTerrain", slope=0.25, probability=0.6),
]
