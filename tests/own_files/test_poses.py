from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dm3d_plugin import load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.poses import (
    NO_TURN,
    TURNS,
    learnt_turns,
    name_of,
    search_rounds,
    seen_turns,
    turns_about,
    turns_to_try,
)
from dm3d_plugin.data.readers.synthetic import SyntheticParts
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.probes import Probes
from tests.support import TINY_PYRAMID, dm3d

NAMES = "table", "lamp", "rocket", "mug"
TINY = {key: value for key, value in TINY_PYRAMID.items() if not key.endswith("num_points")}


def shapes(split, count, kinds=3):
    """Names and points, with y up."""
    reader = SyntheticParts(split, count, 128)
    return [(NAMES[index % 4], reader.read(index)["coord"]) for index in range(count) if index % 4 < kinds]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for index, (name, coord) in enumerate(shapes("train", 80)):
        (root / name).mkdir(exist_ok=True)
        np.save(root / name / f"{index}.npy", coord)
    return root


@pytest.fixture(scope="module")
def weights(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = TINY | {"folder.points": 64, "folder.up": "y", "epoch": 40, "eval_interval": 40, "optimizer.lr": 0.01}
    assert dm3d("train", "custom_classification", options, data=folder, out=out) == 0
    return out / "model.safetensors"


def accuracy(model, matrix, **options):
    names, clouds = zip(*shapes("test", 24), strict=True)
    results = predict(model, [coord @ matrix.T for coord in clouds], **options)
    return np.mean([result.label == name for result, name in zip(results, names, strict=True)])


@pytest.mark.parametrize("augment", [[], [dict(type="DM3DRotate", step=90)], [dict(type="DM3DRotate", axis="yz")]])
def test_one_of_the_turns_to_try_brings_any_pose_to_a_learnt_one(augment):
    learnt = learnt_turns(augment)
    turns = turns_to_try(learnt)
    assert turns[0] == NO_TURN and len(turns) <= 24 // min(4, len(learnt))
    assert all(any(name_of(TURNS[turn] @ pose) in learnt for turn in turns) for pose in TURNS.values())
    assert set(turns_to_try(learnt, up="z")) <= set(turns_about("z"))


def test_a_small_tilt_teaches_no_quarter_turn():
    assert learnt_turns([dict(type="DM3DRotate", degrees=10), dict(type="DM3DRotate", step=180)]) == [NO_TURN]
    assert turns_to_try(learnt_turns([dict(type="DM3DRandomOrientation")])) == [NO_TURN]


def test_a_turn_of_only_some_clouds_is_still_searched_for_but_is_no_wrong_pose():
    sometimes = [dict(type="DM3DFlip"), dict(type="DM3DRotate", step=90, probability=0.4)]
    assert learnt_turns(sometimes) == [NO_TURN]
    assert seen_turns(sometimes) == turns_about("y")
    assert seen_turns([dict(type="DM3DRotate", probability=0)]) == [NO_TURN]


@pytest.mark.parametrize(("up", "sizes"), [("y", [1, 4, 3, 16]), ("z", [1, 3, 4, 16]), (None, [1, 23])])
def test_the_rounds_hold_each_turn_once(up, sizes):
    rounds = search_rounds(list(TURNS), up)
    assert list(map(len, rounds)) == sizes
    assert sorted(turn for turns in rounds for turn in turns) == sorted(TURNS)


@pytest.mark.parametrize(
    ("scores", "best", "unread"),
    [
        ([[5], [9], [9]], 0, 2),  # sure as given
        ([[0], [1, 6], [9]], 2, 1),
        ([[0], [1, 3], [2, 4]], 4, 0),  # none is sure
        ([[0], [1, 3], [2, 2.5]], 2, 0),
        ([[4], [5.5], [5.9]], 0, 0),  # none makes up for the head start
    ],
)
def test_the_search_reads_rounds_until_its_best_pose_is_sure(scores, best, unread):
    probes = Probes(None, SimpleNamespace(pose_probe={"sure": 5.0, "margin": 2.0}, familiarity={}))
    probes.pose_scores = lambda summary: summary[:, 0]
    rounds = (torch.tensor(each)[:, None] for each in scores)
    number, summary = probes.search(next(rounds)[0], rounds)
    assert (number, len(list(rounds))) == (best, unread)
    assert summary.item() == [score for each in scores for score in each][best]


def test_a_shape_gets_its_class_whichever_axis_is_up(weights):
    model, lying = load(weights), [TURNS[turn] for turn in ("x,-z,y", "y,z,x", "x,-y,-z")]
    assert min(accuracy(model, turn) for turn in lying) > 0.9
    assert np.mean([accuracy(model, turn, turn=False) for turn in lying]) < 0.8


def test_a_turn_about_the_up_axis_is_learnt_by_default(weights):
    cos, sin = np.cos(0.7), np.sin(0.7)
    assert accuracy(load(weights), np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]), turn=False) > 0.9


def test_the_output_says_how_a_shape_was_turned_and_up_overrides_it(weights, tmp_path, run_predict):
    np.save(path := tmp_path / "table.npy", shapes("test", 1)[0][1] @ TURNS["x,-z,y"].T)
    _, [found], _ = run_predict(weights, path)
    assert (found["label"], found["up"], found["turn"]) == ("table", "z", "x,z,-y")
    for words, up in (["--up", "x"], "x"), (["--no-turn"], "y"):
        _, [told], _ = run_predict(weights, path, *words)
        assert told["up"] == up and told["unfamiliar"]


def test_shapes_of_another_class_are_flagged_and_most_others_are_not(weights):
    model, everything = load(weights), shapes("test", 48, kinds=4)
    results = predict(model, [coord for _, coord in everything])
    flags, is_mug = np.array([each.unfamiliar for each in results]), np.array([n == "mug" for n, _ in everything])
    assert flags[is_mug].mean() > 0.7 and flags[~is_mug].mean() < 0.2
    assert all(any("unfamiliar" in note for note in each.notes) == each.unfamiliar for each in results)


@pytest.mark.parametrize(("turn", "most"), [(NO_TURN, 3), ("x,-z,y", 4)])
def test_the_search_stops_early_for_most_shapes_with_y_or_z_up(weights, turn, most):
    model, clouds, seen = load(weights), [coord @ TURNS[turn].T for _, coord in shapes("test", 24)], []
    model.backbone.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    predict(model, clouds)
    assert sum(seen) / len(clouds) - 1 < most  # One pass gives the classes. Trying every turn takes six.


def test_a_card_that_weighs_two_signs_still_flags_by_those(weights):
    model, clouds = load(weights), [coord for _, coord in shapes("test", 2)]
    for limit, is_flagged in (-1e6, False), (1e6, True):
        model.card.familiarity |= {"weights": model.card.familiarity["weights"][:2], "limit": limit}
        assert [result.unfamiliar for result in predict(model, clouds)] == [is_flagged] * 2


def test_the_search_does_not_depend_on_the_batch(weights):
    model, clouds = load(weights), [coord @ TURNS["y,z,x"].T for _, coord in shapes("test", 4)]
    assert [each.turn for each in predict(model, clouds)] == [predict(model, each).turn for each in clouds]


@pytest.mark.parametrize(
    ("options", "last_step"),
    [
        ({}, dict(type="DM3DRotate", axis="yz")),
        ({"folder.up": "z"}, dict(type="DM3DRotate", axis="z")),
        ({"folder.rotation": "any"}, dict(type="DM3DRandomOrientation")),
        ({"folder.rotation": None}, dict(type="DM3DShift", limit=0.1)),
    ],
)
def test_folder_rotation_chooses_the_augmentation(folder, options, last_step):
    assert load_config("custom_classification", {"data_root": str(folder), **options}).augment[-1] == last_step


def test_an_unknown_rotation_is_refused(folder):
    with pytest.raises(InputError, match="none, up or any"):
        load_config("custom_classification", {"data_root": str(folder), "folder.rotation": "yaw"})
