"""How steadily GDR trains: gradient norms and scores of finished runs, on even clouds and on uneven ones.

    python tools/gdr_stability.py exp/study/*/seed*/config.py

Each row is the mean over the runs of one recipe, which share a parent folder.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import nn

sys.path[0] = str(Path(__file__).resolve().parents[1])

from dm3d_plugin.config.load import Config
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.augment import Augmentation
from dm3d_plugin.data.batch import collate, select_points, to_device
from dm3d_plugin.data.dataset import CloudDataset, evaluation_loader
from dm3d_plugin.evaluation.evaluator import Evaluator
from dm3d_plugin.models import build_model, load
from dm3d_plugin.models.recording import recording
from dm3d_plugin.training.run import seed_everything

BATCHES = 4
DENSITY_RATIO = 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def thinned(sample: dict[str, Any], seed: int) -> dict[str, Any]:
    """Along its longest axis, the cloud's density falls by DENSITY_RATIO."""
    coord = sample["coord"].numpy()
    along = coord[:, np.ptp(coord, axis=0).argmax()]
    kept_share = DENSITY_RATIO ** -((along - along.min()) / (np.ptp(along) or 1))
    return select_points(sample, np.flatnonzero(np.random.default_rng(seed).random(len(along)) < kept_share))


def gradients(model: nn.Module, samples: list[dict[str, Any]], config: Config) -> dict[str, float]:
    """Over a few training batches: the median norm of the gradient of Δt's weights, and the largest of all weights."""
    seed_everything(0)
    of_shift, of_all, spreads, widths = [], [], [], []
    for _ in range(BATCHES):
        chosen = [samples[index] for index in torch.randperm(len(samples))[: config.batch_size]]
        model.train().zero_grad()
        with recording(model) as records:
            model(Augmentation(config.augment)(to_device(collate(chosen), DEVICE)))["loss"].backward()
        found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        rows = [gradient[3] for name, gradient in found.items() if name.endswith("offsets.predict.weight")]
        of_shift.append(float(torch.cat(rows).norm()) if rows else 0.0)
        of_all.append(float(torch.cat([gradient.flatten() for gradient in found.values()]).norm()))
        spreads += [record.statistics().get("shift_spread", np.nan) for record in records]
        widths += [record.statistics().get("sigma_t", np.nan) for record in records]
    return {"Δt": median(of_shift), "all": max(of_all), "spread": fmean(spreads), "σ": fmean(widths)}


def measure(path: Path) -> dict[str, float]:
    config = load_config(path)
    dataset = CloudDataset(config.data.test)
    even = [dataset[index] for index in range(len(dataset))]
    uneven = [thinned(sample, seed) for seed, sample in enumerate(even)]
    trained = load(path.with_name("model.safetensors"), DEVICE)
    evaluator = Evaluator(trained, evaluation_loader(uneven, config.batch_size_test, 0), config.task, config.data)
    score = evaluator.evaluate()[evaluator.scores[0]]  # before training mode moves BatchNorm's statistics
    seed_everything(config.seed)
    start = gradients(build_model(config.model.to_dict()).to(DEVICE), even, config)
    end, end_uneven = gradients(trained, even, config), gradients(trained, uneven, config)
    return {
        "Δt's gradient, untrained": start["Δt"],
        "trained": end["Δt"],
        "trained, uneven": end_uneven["Δt"],
        "whole gradient": end["all"],
        "whole, uneven": end_uneven["all"],
        "σ_t": end["σ"],
        "Δt's spread": end["spread"],
        "score, uneven": score,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", type=Path, metavar="CONFIG", help="a finished run's config.py")
    recipes = defaultdict(list)
    for path in parser.parse_args().configs:
        recipes[path.resolve().parents[1].name].append(path)
    for number, (name, paths) in enumerate(recipes.items()):
        runs = [measure(path) for path in paths]
        if not number:
            print(" | ".join(["recipe", *runs[0]]))
        print(" | ".join([name, *(f"{fmean(run[key] for run in runs):.3g}" for key in runs[0])]), flush=True)


if __name__ == "__main__":
    main()
