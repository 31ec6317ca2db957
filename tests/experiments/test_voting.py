import pytest
import torch

from dm3d_plugin.data.augment import Augmentation
from dm3d_plugin.data.batch import collate, to_device
from dm3d_plugin.evaluation.voting import Voting
from tests.host.harness import in_pointcept, needs_pointcept
from tests.support import TINY_DEMO, TINY_MODELNET, dm3d, read_metrics


def test_votes_are_averaged_and_depend_only_on_the_seed_and_the_cloud(device):
    clouds = [{"coord": torch.randn(20 + size, 3), "name": f"cloud {size}"} for size in range(3)]
    augment = Augmentation([dict(type="DM3DResample", count=8), dict(type="DM3DScale", low=0.5, high=2)])
    seen = []

    def centroids(batch):
        seen.append(batch["coord"].view(-1, 8, 3).mean(1))
        return {"cls_logits": seen[-1]}

    def vote(clouds, seed=0):
        return Voting(centroids, augment, 4, seed)(to_device(collate(clouds), device))["cls_logits"]

    state, together = torch.get_rng_state(), vote(clouds)
    assert len(seen) == 4 and not torch.equal(seen[0], seen[1]) and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(together, sum(seen) / 4)
    torch.testing.assert_close(vote(clouds[::-1]).flip(0), together)
    torch.testing.assert_close(vote(clouds[1:2]), together[1:2])
    assert not torch.allclose(vote(clouds, seed=1), together)


def check_voting_stands_apart(engine, data, out):
    assert dm3d("train", "modelnet40", TINY_MODELNET, engine=engine, data=data, out=out / "run") == 0
    weights = out / "run/model.safetensors"
    assert dm3d("test", "modelnet40", TINY_MODELNET, engine=engine, data=data, weights=weights, out=out, votes=3) == 0
    plain, voted = read_metrics(out / "run"), read_metrics(out)
    assert voted["confusion_matrix"] == plain["confusion_matrix"] and "voting" not in plain
    assert voted["voting"].keys() == {"votes", "seed", "accuracy", "mean_class_accuracy"}
    assert f"With 3 votes (seed 0): accuracy {voted['voting']['accuracy']:.4f}" in (out / "test.log").read_text()


def test_voting_is_reported_apart(modelnet, tmp_path):
    check_voting_stands_apart("standalone", modelnet, tmp_path)


@needs_pointcept
@in_pointcept
def test_voting_under_pointcept(modelnet, tmp_path):
    check_voting_stands_apart("pointcept", modelnet, tmp_path)


@pytest.mark.parametrize(("votes", "cause"), [(2, "Voting is for classification"), (-1, "at least 0")])
def test_voting_that_cannot_work_is_refused(votes, cause, capsys):
    assert dm3d("test", "demo", TINY_DEMO, votes=votes) == 1
    assert cause in capsys.readouterr().err
