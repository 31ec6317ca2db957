import pickle
import statistics

import numpy as np
import pytest

from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.readers.folds import open_fold
from dm3d_plugin.data.readers.pickles import read_arrays
from dm3d_plugin.errors import InputError
from dm3d_plugin.training.run import Run
from tests.experiments.data import fold_contents, write_folds
from tests.host.harness import in_pointcept, needs_pointcept
from tests.support import TINY_MODELNET, dm3d, read_metrics

NAMES = load_config("modelnet40").data.names
TINY = {**TINY_MODELNET, "batch_size": 10}


def sweep(data, out, options=TINY, **flags):
    return dm3d(
        "fewshot", "modelnet40_fewshot", options, data=data, out=out, **{"way": 5, "shot": 10, "folds": 2} | flags
    )


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_read_from_every_protocol(protocol, tmp_path):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = [grid, np.asfortranarray(grid), grid.astype(">f4"), grid[:, ::2], np.int32(7)]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": arrays}, protocol))
    for read, written in zip(read_arrays(tmp_path / "a.pkl")["a"], arrays, strict=True):
        np.testing.assert_array_equal(read, written)


def test_a_published_fold_keeps_its_points_labels_and_classes(tmp_path):
    fold = open_fold(write_folds(tmp_path), NAMES, 5, 10, fold=1, split="test")
    assert fold.classes == ["wardrobe", "vase", "tv_stand", "toilet", "tent"]
    for index, (points, label, _) in enumerate(fold_contents(5, 1)["test"]):
        np.testing.assert_array_equal(fold.read(index)["coord"], points[:, :3])
        assert fold.read(index)["category"] == [label]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (lambda root: MakesFolder(root / "ran"), "only arrays of numbers"),
        (lambda root: (np.array([None]), 0, 39), "array of type O"),
        (lambda root: ("text", 0, 39), "n × 6 array"),
        (lambda root: (np.zeros((9, 6)), 5, 39), "the label 5, outside 0 to 4"),
        (lambda root: (np.zeros((9, 6)), 0, 40), "original label 40"),
        (lambda root: (np.zeros((9, 6)), 0, 3), "one class"),
        (None, "truncated"),
    ],
)
def test_a_bad_fold_is_named_before_any_training(entry, cause, tmp_path, capsys):
    path, contents = write_folds(tmp_path) / "5way_10shot/1.pkl", fold_contents(5)
    contents["test"][0] = entry and entry(tmp_path)
    path.write_bytes(pickle.dumps(contents)[: None if entry else -900])
    assert sweep(tmp_path, tmp_path / "out") == 1
    error = capsys.readouterr().err
    assert str(path) in error and cause in error
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


def list_shapes(root, order=1):
    for split, numbers in (("train", range(30)), ("test", range(30, 55))):
        names = [f"{name}_{number:04}" for name in NAMES for number in numbers]
        (root / f"modelnet40_{split}.txt").write_text("\n".join(names[::order]))


def test_drawn_folds_are_seeded_balanced_and_disjoint(tmp_path):
    list_shapes(tmp_path)
    train, test = (open_fold(tmp_path, NAMES, 5, 10, split=split) for split in ("train", "test"))
    assert "not the published" in train.origin and train.classes == test.classes
    for fold, count in ((train, 10), (test, 20)):
        assert [name[:-5] for name in fold.names] == np.repeat(fold.classes, count).tolist()
    assert len({*train.names, *test.names}) == 150
    for other in (dict(fold=1), dict(seed=1)):
        assert open_fold(tmp_path, NAMES, 5, 10, **other).classes != train.classes
    list_shapes(tmp_path, order=-1)
    assert open_fold(tmp_path, NAMES, 5, 10).names == train.names
    with pytest.raises(InputError, match="lists 30 shapes .* needs 31"):
        open_fold(tmp_path, NAMES, 5, 31)


def test_an_interrupted_sweep_keeps_its_folds_and_ends_the_same(tmp_path, capsys):
    data, out, start_epoch = write_folds(tmp_path / "data"), tmp_path / "out/5way_10shot", Run.start_epoch

    def stop_in_second_fold(run):
        if run.config.data.train.fold == run.epoch == 1:
            raise KeyboardInterrupt
        start_epoch(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "start_epoch", stop_in_second_fold)
        assert sweep(data, out.parent) == 130
    finished = (out / "fold0/model.safetensors").stat().st_mtime_ns
    (other := write_folds(tmp_path / "other") / "5way_10shot/0.pkl").write_bytes(pickle.dumps(fold_contents(5), 3))
    assert sweep(other.parents[1], out.parent) == 1 and "with other data" in capsys.readouterr().err
    assert sweep(data, out.parent, {**TINY, "epoch": 3}) == 1
    assert "epoch=2 (now 3)" in capsys.readouterr().err
    assert sweep(data, out.parent) == 0
    assert (out / "fold0/model.safetensors").stat().st_mtime_ns == finished
    assert "Resuming after epoch 1" in (out / "fold1/train.log").read_text()
    summary, folds = read_metrics(out), [read_metrics(out / f"fold{fold}") for fold in range(2)]
    scores = [fold["accuracy"] for fold in folds]
    assert (summary["accuracy"], summary["accuracy_std"]) == (statistics.fmean(scores), statistics.stdev(scores))
    assert "over 2 folds of ModelNet40, 5-way 10-shot, published folds" in capsys.readouterr().out
    assert sweep(data, out.parent, overwrite=True) == 0
    assert (out / "fold0/model.safetensors").stat().st_mtime_ns != finished
    assert read_metrics(out / "fold1")["training_loss"] == pytest.approx(folds[1]["training_loss"], rel=1e-3)


@needs_pointcept
@in_pointcept
def test_pointcept_runs_all_four_settings(tmp_path):
    settings = [(way, shot) for way in (5, 10) for shot in (10, 20)]
    data = write_folds(tmp_path / "data", settings, folds=1)
    options = {**TINY, "epoch": 1}
    assert dm3d("fewshot", "modelnet40_fewshot", options, engine="pointcept", data=data, out=tmp_path, folds=1) == 0
    for way, shot in settings:
        fold = read_metrics(tmp_path / f"{way}way_{shot}shot/fold0")
        assert (fold["engine"], len(fold["per_class"])) == ("pointcept", way)
        assert read_metrics(tmp_path / f"{way}way_{shot}shot")["accuracy"] == fold["accuracy"]
