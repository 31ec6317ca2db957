from copy import deepcopy
from itertools import pairwise

import pytest
import torch

import dm3d_plugin
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.readers.synthetic import SyntheticParts
from dm3d_plugin.data.transforms import prepare_batch
from dm3d_plugin.errors import InputError
from dm3d_plugin.evaluation.metrics import PartIoU
from dm3d_plugin.models.weights import read_checkpoint
from dm3d_plugin.training import standalone
from dm3d_plugin.training.run import Run
from dm3d_plugin.training.step import TrainingStep
from tests.support import TINY_DEMO, TINY_MODELNET, TINY_SHAPENETPART, read_metrics

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="runs repeat bit for bit only on a CPU")


def demo(out, **options):
    return load_config("demo", {**TINY_DEMO, "save_path": str(out), **options})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    standalone.train(demo(out, epoch=3))
    return out


@pytest.mark.parametrize("name", ["shapenetpart", "shapenetpart_small", "modelnet40", "modelnet40_small"])
def test_shipped_configs_train_and_evaluate(name, request, tmp_path):
    layout, tiny = ("modelnet", TINY_MODELNET) if "modelnet" in name else ("shapenetpart", TINY_SHAPENETPART)
    config = load_config(name, {**tiny, "data_root": str(request.getfixturevalue(layout)), "save_path": str(tmp_path)})
    current = standalone.build_run(config)
    current.start_epoch()
    assert current.step(next(iter(current.loader)), 0).isfinite()
    current.evaluate()
    assert current.results["samples"] == len(current.evaluator.loader.dataset)


def test_the_classifier_learns_and_neither_order_nor_batch_size_changes_its_score(modelnet, tmp_path):
    options = {**TINY_MODELNET, "data_root": str(modelnet), "save_path": str(tmp_path / "run")}
    longer = {"epoch": 40, "eval_interval": 40, "batch_size": 9, "optimizer.lr": 1e-2}
    trained = standalone.train(load_config("modelnet40_small", {**options, **longer}))
    assert trained["accuracy"] > 0.75
    assert (tmp_path / "run/confusion.png").is_file()
    listing = modelnet / "modelnet40_test.txt"
    listing.write_text("\n".join(sorted(listing.read_text().split(), key=lambda name: name[::-1])))
    for size in (1, 4):
        test = {"weight": str(tmp_path / "run/model.safetensors"), "batch_size_test": size}
        results = standalone.test(load_config("modelnet40_small", {**options, **test}))
        assert results["confusion_matrix"] == trained["confusion_matrix"]


def test_the_weights_file_alone_reproduces_the_score_from_raw_points(finished):
    model, cpu = dm3d_plugin.load(finished / "model.safetensors"), torch.device("cpu")
    assert model.card.category_names == ["Table", "Lamp", "Rocket", "Mug"]
    metric, reader = PartIoU(demo(finished).data, cpu), SyntheticParts("test", count=5, points=64)
    for index in range(5):
        batch = prepare_batch([reader.read(index)], model.card.preprocessing, cpu)
        output = model(batch)
        assert len(output["seg_logits"]) == len(reader.read(index)["coord"])
        metric.update(batch, output)
    assert metric.results()["instance_miou"] == pytest.approx(read_metrics(finished)["instance_miou"])


def test_resuming_with_another_recipe_is_refused(finished):
    with pytest.raises(InputError, match=r"started with epoch=3 \(now 4\)"):
        standalone.train(demo(finished, epoch=4, resume=True))


@pytest.mark.parametrize(
    "fatal_step, cause", [(4, "nan in epoch 2, step 2, on synthetic_train_"), (6, "NaN|weights are not finite")]
)
def test_divergence_stops_the_run_and_keeps_the_good_weights(tmp_path, monkeypatch, fatal_step, cause):
    update, steps = TrainingStep._update, []

    def update_and_diverge(self):
        steps.append(update(self))
        if len(steps) == fatal_step:
            self.parameters[-1].data.fill_(torch.nan)

    monkeypatch.setattr(TrainingStep, "_update", update_and_diverge)
    with pytest.raises(InputError, match=cause):
        standalone.train(demo(tmp_path, evaluate=False))
    assert read_checkpoint(tmp_path / "model/model_last.pth")["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in dm3d_plugin.load(tmp_path / "model.safetensors").parameters())


@on_cpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_processes_change_nothing(finished, tmp_path):
    results = standalone.train(demo(tmp_path, epoch=3, num_worker=1))
    assert results["training_loss"] == read_metrics(finished)["training_loss"]


def test_frozen_statistics_stay_as_they_are_while_the_weights_learn(tmp_path, monkeypatch):
    states, save = [], Run.save

    def note_and_save(self):
        states.append(deepcopy(self.model.state_dict()))
        save(self)

    monkeypatch.setattr(Run, "save", note_and_save)
    standalone.train(
        demo(tmp_path, epoch=3, eval_interval=1, evaluate=False, frozen_statistics=0.5, weight_averaging=0)
    )
    norms = [key.removesuffix("running_var") for key in states[0] if key.endswith("running_var")]
    for name, changes in ("running_mean", [True, False]), ("running_var", [True, False]), ("weight", [True, True]):
        changed = [{not a[norm + name].equal(b[norm + name]) for norm in norms} for a, b in pairwise(states)]
        assert changed == [{each} for each in changes]
    with pytest.raises(InputError, match=r"frozen_statistics=0.5 \(now unset\)"):
        standalone.train(demo(tmp_path, epoch=3, evaluate=False, weight_averaging=0, resume=True))
