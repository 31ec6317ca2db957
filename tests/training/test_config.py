import pytest

from dm3d_plugin.config.load import find_config, format_config, shipped_configs
from dm3d_plugin.config.overrides import load_config, parse_options
from dm3d_plugin.errors import InputError
from dm3d_plugin.training.checks import check_standalone


def test_the_recipes_are_the_papers():
    parts, classes = load_config("shapenetpart"), load_config("modelnet40")
    for config in (parts, classes):
        assert (config.epoch, config.optimizer) == (300, dict(type="AdamW", lr=5e-4, weight_decay=0.05))
        assert (config.scheduler.warmup_epochs, config.model.criteria[0].label_smoothing) == (10, 0)
    assert (parts.batch_size, parts.clip_grad, parts.data.train.split) == (40, None, ["train", "val"])
    assert (parts.model.backbone.depth, parts.model.backbone.drop_path) == (4, 0.3)
    assert [list(step.values())[1:] for step in parts.augment] == [[2048, True], [0.8, 1.25], [0.1]]
    assert (classes.batch_size, classes.clip_grad) == (32, 10)
    assert (classes.model.backbone.depth, classes.model.backbone.drop_path) == (6, 0.1)
    assert [list(step.values())[1:] for step in classes.augment] == [[1024], [2 / 3, 3 / 2, True], [0.2]]
    assert [classes.data[split].transform[1]["count"] for split in ("train", "test")] == [1200, 1024]


@pytest.mark.parametrize("name", ["demo", "shapenetpart", "modelnet40_small"])
def test_a_flat_config_reads_back_the_same(name, tmp_path):
    config = load_config(name, {"save_path": 'it\'s "here"\\'})
    (tmp_path / "flat.py").write_text(format_config(config.to_dict()))
    assert load_config(tmp_path / "flat.py") == config


def test_every_shipped_config_starts_with_its_summary():
    assert all(path.read_text().startswith("# ") for path in shipped_configs().values())


def test_option_values():
    words = [
        "a=3",
        "b=1e-3",
        "c=None",
        "d=true",
        "e=1,2",
        "f=[train,val]",
        "g=DM3D-v1m1",
        "h=dict(x=y)",
        "data_root=2024",
    ]
    assert list(parse_options(words).values()) == [
        3,
        1e-3,
        None,
        True,
        [1, 2],
        ["train", "val"],
        "DM3D-v1m1",
        {"x": "y"},
        "2024",
    ]
    with pytest.raises(InputError, match="key=value"):
        parse_options(["epoch"])


def test_overrides_take_effect_where_they_point_and_only_there():
    options = {
        "epoch": 30,
        "data_root": "/x",
        "data.test.transform.1.count": 8,
        "model.criteria.0.label_smoothing": 0.2,
    }
    config = load_config("modelnet40", options)
    assert (config.epoch % config.eval_epoch, config.model.criteria[0].label_smoothing) == (0, 0.2)
    assert {config.data[split].data_root for split in ("train", "val", "test")} == {"/x"}
    assert [config.data[split].transform[1]["count"] for split in ("val", "test")] == [1024, 8]
    assert load_config("modelnet40", {"epoch": 30, "eval_epoch": 2}).eval_interval == 15


def test_a_config_of_ones_own(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(f"import os\n_base_ = {str(find_config('modelnet40'))!r}\ndata_root = os.sep\nwidth = 3\n")
    assert load_config(path).data.val.data_root == "/"
    with pytest.raises(InputError, match="would change nothing"):
        load_config(path, {"width": 4})
    for text, cause in (("_base_ = ['mine.py']", "inherits from itself"), ("a = (", "SyntaxError"), ("", "no `model`")):
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            load_config(path)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"epochs": 3}, "Did you mean epoch"),
        ({"lr": 3}, "Did you mean optimizer.lr"),
        ({"augment.7.count": 3}, "no option 'augment.7.count'"),
        ({"data.test.spilt": "val"}, "no option 'spilt'"),
        ({"epoch": "ten"}, "whole number"),
        ({"batch_size": 0}, "whole number"),
        ({"data.num_classes": 7}, "40 classes"),
        ({"model.head.num_classes": 7}, "40 classes"),
        ({"train.type": "DefaultTrainer"}, "'DefaultTrainer' needs --engine pointcept"),
        ({"data.train.transform.0.type": "RandomFlip"}, "'RandomFlip'.*--engine pointcept"),
        ({"enable_wandb": True}, "needs --engine pointcept"),
        ({"mix_prob": 0.8}, "only for scenes"),
    ],
)
def test_an_override_that_cannot_work_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        check_standalone(load_config("modelnet40", options))
