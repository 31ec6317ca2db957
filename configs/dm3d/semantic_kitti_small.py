# The scene recipe for a CPU, on SemanticKITTI's sweeps. --data names the folder that holds the sequences.
_base_ = ["custom_scene.py"]

save_path = "exp/semantic_kitti_small"

# The benchmark's 19 classes and their numbers in the files. Predictions give the first number.
classes = {
    "car": [10, 252], "bicycle": [11], "motorcycle": [15], "truck": [18, 258],
    "other-vehicle": [20, 13, 16, 256, 257, 259], "person": [30, 254], "bicyclist": [31, 253],
    "motorcyclist": [32, 255], "road": [40, 60], "parking": [44], "sidewalk": [48], "other-ground": [49],
    "building": [50], "fence": [51], "vegetation": [70], "trunk": [71], "terrain": [72], "pole": [80],
    "traffic-sign": [81],
}  # fmt: skip
folder = dict(
    names={number: name for name, numbers in classes.items() for number in numbers},
    codes={name: numbers[0] for name, numbers in classes.items()},
    ignore="others",
    val=["08"],
    start_from=None,
)

del classes
