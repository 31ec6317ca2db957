import numpy as np

from tests.scenes.data import TINY_SCENE_BACKBONE
from tests.support import dm3d, read_metrics


def write_site(path, rng, count=4000):
    """Ground (2) and a roof (6) on 18 m square, and two posts (70) that hold 0.2% of the points."""
    ground = np.column_stack([rng.uniform(0, 18, (count, 2)), rng.normal(0, 0.03, count)])
    roof = (abs(ground[:, :2] - rng.uniform(7, 11, 2)) < 4).all(1)
    ground[roof, 2] += 5
    feet = np.column_stack([[1.5, 16.5], rng.uniform(1, 17, 2)])
    posts = np.column_stack([feet.repeat(4, 0), np.tile(np.linspace(0.5, 2, 4), 2)])
    rows = np.column_stack([np.vstack([ground, posts]), np.r_[np.where(roof, 6, 2), [70] * 8]])
    np.savetxt(path, rows, "%g", ",", header="x,y,z,label", comments="")


def test_the_default_recipe_learns_a_class_of_two_points_in_a_thousand(tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    data.mkdir()
    for index in range(5):
        write_site(data / f"{index}.csv", rng)
    assert dm3d("train", "custom_scene", {**TINY_SCENE_BACKBONE, "epoch": 25}, data=data, out=tmp_path / "run") == 0
    posts = read_metrics(tmp_path / "run")["per_class"][-1]
    assert posts["points"] == 8 and posts["iou"] > 0.6
