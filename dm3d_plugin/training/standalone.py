"""The standalone engine: a short loop on one device, for machines without Pointcept or without CUDA."""

from pathlib import Path

import torch

from ..config.load import Config
from ..data.dataset import CloudDataset, evaluation_loader, training_loader
from ..evaluation.metrics import Results
from ..models import build_model
from .checks import check_standalone
from .events import EventWriter
from .folder import RunFolder
from .optimization import build_optimizer, build_scheduler
from .run import Run, seed_everything
from .step import TrainingStep
from .testing import load_for_testing, per_rank, score

ENGINE = "standalone"


def _build_model(config: Config) -> torch.nn.Module:
    return build_model(config.model.to_dict()).to("cuda" if torch.cuda.is_available() else "cpu")


def build_run(config: Config) -> Run:
    check_standalone(config)
    folder = RunFolder(config.save_path)
    folder.check_for_training(config)
    seed_everything(config.seed)
    model = _build_model(config)
    optimizer = build_optimizer(config, model)
    workers = config.num_worker or 0
    balance = config.get("class_balance", 0.0)
    loader = training_loader(CloudDataset(config.data.train), config.batch_size, workers, config.seed, balance=balance)
    val_loader = None
    if config.evaluate:
        val_loader = evaluation_loader(CloudDataset(config.data.val), per_rank(config.batch_size_val), workers)
    step = TrainingStep(model, optimizer, build_scheduler(config, optimizer, len(loader)), config, len(loader))
    return Run(config, folder, step, loader, val_loader, ENGINE)


def train(config: Config) -> Results:
    """Train into `config.save_path`, and return the contents of metrics.json."""
    run = build_run(config)
    run.restore()
    with EventWriter(str(run.folder.path)) as writer:
        run.writers.append(writer)
        while run.epoch < config.epoch:
            run.start_epoch()
            for index, batch in enumerate(run.loader):
                run.note_step(run.step(batch, index), batch)
            run.progress.end_epoch()
            if run.is_milestone:
                run.evaluate()
                run.save()
    run.finish()
    return run.metrics()


def test(config: Config, out: Path | None = None) -> Results:
    """Score `config.weight` on the test split."""
    check_standalone(config)
    model = _build_model(config)
    load_for_testing(model, config)
    return score(model, config, CloudDataset, out, ENGINE)
