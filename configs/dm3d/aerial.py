# Ground, vegetation and buildings in airborne LiDAR. --data names a folder of tiles that have LAS's standard classes.
_base_ = ["custom_scene.py"]

save_path = "exp/aerial"
folder = dict(
    names={2: "ground", 3: "vegetation", 4: "vegetation", 5: "vegetation", 6: "building"},
    ignore="others",
    features=[],  # Colour and intensity differ too much between flights.
    start_from=None,
)
