import numpy as np
import pytest
import torch

from dm3d_plugin import build_model, embed, load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.files import Cloud
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.weights import ModelCard, save_weights
from tests.experiments.shrinking import tiny_options
from tests.own_files.data import terrain


def untrained(name, folder):
    config = load_config(name, tiny_options(name, folder)).to_dict()
    model = build_model(config["model"]).eval()
    model.card = ModelCard.from_config(config)
    return model


@torch.no_grad()
def test_a_classifiers_head_gives_its_probabilities_from_them(classifier, shape):
    model = load(classifier)
    vectors = embed(model, [shape, shape[:100]])
    expected = [result.probabilities for result in predict(model, [shape, shape[:100]])]
    np.testing.assert_allclose(model.head(torch.tensor(np.stack(vectors))).softmax(1), expected, atol=1e-5)
    assert predict(model, shape).features is None


@torch.no_grad()
def test_each_point_of_an_object_has_its_row(segmenter, shape):
    model, shape[5] = load(segmenter), np.nan
    features, result = embed(model, shape, category="Lamp"), predict(model, shape, category="Lamp")
    probabilities = model.head(torch.from_numpy(features))[:, list(result.names)].softmax(1).numpy()
    np.testing.assert_allclose(np.delete(probabilities, 5, 0), np.delete(result.probabilities, 5, 0), atol=1e-5)
    assert not features[5].any()


@torch.no_grad()
def test_each_point_of_a_tiled_scan_has_its_row(tmp_path, monkeypatch):
    model, coord = untrained("scannet_small", tmp_path), terrain(0, 2500, (6, 6))[0]
    scan = Cloud(coord, color=np.full((2500, 3), 99, np.uint8))
    result = predict(model, scan, tile_points=1000, features=True)
    probabilities = model.seg_head(torch.from_numpy(result.features)).softmax(1)
    np.testing.assert_allclose(probabilities, result.probabilities, atol=1e-5)
    monkeypatch.setattr("dm3d_plugin.prediction.features.MOST_FEATURES", 2500)
    with pytest.raises(InputError, match="pass the limit"):
        embed(model, scan)


def test_pre_training_weights_write_features_that_are_not_read_again(tmp_path, shape, run_predict):
    model, data = untrained("pretrain/modelnet40", tmp_path), tmp_path / "data"
    save_weights(tmp_path / "w.safetensors", model, model.card)
    data.mkdir()
    np.save(data / "shape.npy", shape)
    for _ in range(2):
        status, [result], _ = run_predict(tmp_path / "w.safetensors", data, "--features", "--out", data)
        assert status == 0 and np.load(result["features"]).shape == (24,)
        np.testing.assert_allclose(np.load(result["features"]), embed(model, shape), atol=1e-6)
