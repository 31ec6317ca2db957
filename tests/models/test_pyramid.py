import copy

import pytest
import torch

from dm3d_plugin import build_model, ops
from dm3d_plugin.errors import InputError

PYRAMID = dict(
    type="DM3D-v1m1",
    num_points=24,
    num_patches=4,
    channels=12,
    depth=1,
    frequencies=1,
    embedding=dict(type="pyramid", level_channels=(4, 8), depths=(1, 0, 1), neighbours=3),
    decoder=dict(type="pyramid", hidden_channels=8),
    block=dict(states=2),
)


def build(**settings):
    torch.manual_seed(0)
    return build_model(PYRAMID | settings).eval()


def batch_of(*clouds):
    return {"coord": torch.cat(clouds), "offset": torch.tensor([len(each) for each in clouds]).cumsum(0)}


@pytest.mark.parametrize("settings", [{}, dict(depth=0), dict(decoder=dict(levels=[8], edge_channels=8))])
@torch.no_grad()
def test_every_point_is_labelled_whatever_its_batch_and_its_order(settings):
    model, cloud = build(**settings), torch.randn(90, 3) / 2
    alone = model(batch_of(cloud))
    assert alone.shape == (90, model.out_channels) and len(alone.unique(dim=0)) == 90
    torch.testing.assert_close(model(batch_of(torch.randn(1, 3), cloud, 9 * torch.randn(200, 3)))[1:91], alone)
    order = torch.randperm(90)
    torch.testing.assert_close(model(batch_of(cloud[order])), alone[order])


def test_a_classifier_pools_widened_tokens_and_a_segmenter_has_no_such_layer():
    model, cloud = build(enc_mode=True, pool_channels=20), torch.randn(40, 3) / 2
    together = model(batch_of(cloud, torch.randn(30, 3)))
    assert together.shape == (2, 32) and model.out_channels == 32
    torch.testing.assert_close(model(batch_of(cloud))[0], together[0])
    together.sum().backward()
    assert model.widen.linear.weight.grad.any()
    assert build(pool_channels=20).state_dict().keys() == build().state_dict().keys()


def test_the_decoder_also_serves_the_papers_embedding():
    model = build(embedding="patch", patch_size=4, embed_channels=(4, 4, 4))
    assert model(batch_of(torch.rand(30, 3))).shape == (30, 8)


def test_each_level_pools_the_neighbours_of_its_own_points():
    model, seen = build(), []
    for level in model.embedding.levels:
        level.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    model(batch_of(torch.rand(50, 3), torch.rand(40, 3)))
    assert [points.packing.sizes for points, *_ in seen] == [(24, 24), (10, 10), (4, 4)]
    for (finer, *_), (points, _, _, members) in zip(seen, seen[1:], strict=False):
        assert torch.equal(finer.coord[members.index[:, 0]], points.coord)
    tokens = seen[-1][0]
    assert ops.curve_order(tokens.coord, tokens.packing, model.grid_size).tolist() == list(range(8))


def test_training_matches_the_plain_operators_in_float64(backend, device, assert_near):
    model, batch = build(depth=0).train(), batch_of(torch.rand(30, 3), torch.rand(26, 3))
    results = []
    for each in copy.deepcopy(model).double(), model.to(device):
        weight = next(each.parameters())
        features = each({**batch, "coord": batch["coord"].to(weight)})
        features.square().sum().backward()
        results.append([features, torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])])
    for exact, ours in zip(*results, strict=True):
        assert_near(ours, exact, 1e-3)


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(num_points=None), "needs num_points"),
        (dict(enc_mode=True, pool_channels=0), "pool_channels must be"),
        (dict(patch_size=8), "no patch_size"),
        (dict(embedding=dict(type="pyramid", depths=[1])), "depths for each level"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)
