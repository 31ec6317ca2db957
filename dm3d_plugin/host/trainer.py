"""Pointcept's trainer, running our training step."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pointcept.utils.comm as comm
import torch
from pointcept.datasets import point_collate_fn
from pointcept.engines.defaults import create_ddp_model
from pointcept.engines.train import TRAINERS, Trainer, TrainerBase
from pointcept.utils.scheduler import SCHEDULERS as HOST_SCHEDULERS
from torch.utils.data import DataLoader

from ..config.load import Config
from ..data.batch import collate
from ..data.dataset import evaluation_loader, training_loader
from ..models import build_model
from ..training import optimization
from ..training.checks import check_settings
from ..training.events import EventWriter
from ..training.folder import RunFolder
from ..training.gradients import Replica
from ..training.run import Run, seed_everything
from ..training.step import TrainingStep, uses_graphs
from ..training.testing import per_rank
from .datasets import build_dataset
from .registration import build_in
from .settings import ENGINE, ensure_log, from_host


def _matches(rule: Config, names: list[str]) -> bool:
    return any(rule.get("keyword", "") in name for name in names)


@TRAINERS.register_module()
class DM3DTrainer(Trainer):
    """One of its epochs is one pass over the data. The hooks in hooks.py reach the shared state through `run`.

    Pointcept's has no batch augmentation, waits for the GPU under AMP, cannot run without workers, and hangs on a full
    disk.
    """

    def __init__(self, cfg: Any) -> None:
        self.settings = settings = from_host(cfg)
        check_settings(settings, comm.get_world_size())
        folder = RunFolder(settings.save_path)
        folder.check_for_training(settings)
        ensure_log(cfg, folder.path / "train.log")
        torch.backends.cudnn.deterministic = torch.are_deterministic_algorithms_enabled()  # Pointcept's seeding set it
        self.scores_itself = any(hook["type"] == "DM3DEvaluator" for hook in settings.hooks)
        cfg.hooks, cfg.test = settings.to_dict()["hooks"], settings.test.to_dict()  # ours, for Pointcept's own configs
        super().__init__(cfg)
        self.max_epoch = settings.epoch
        step = TrainingStep(self.model, self.optimizer, self.scheduler, settings, len(self.train_loader))
        self.scaler = step.scaler
        val_loader = self.val_loader if self.scores_itself else None
        self.run = Run(settings, folder, step, self.train_loader, val_loader, ENGINE)
        if self.writer is not None:
            self.run.writers.append(self.writer)

    def train(self) -> None:
        """Trainer's own loop turns every error into a traceback and an exit."""
        with self.writer or nullcontext():
            TrainerBase.train(self)

    def before_epoch(self) -> None:
        self.run.epoch = self.epoch
        self.run.start_epoch()
        self.data_iterator = enumerate(self.train_loader)
        super().before_epoch()

    def run_step(self) -> None:
        loss = self.run.step(self.comm_info["input_dict"], self.comm_info["iter"])
        self.comm_info["model_output_dict"] = {"loss": loss}
        if self.cfg.empty_cache:
            torch.cuda.empty_cache()

    def build_model(self) -> torch.nn.Module:
        seed_everything(self.settings.seed)
        model = build_model(self.settings.model.to_dict())
        if self.cfg.sync_bn:
            model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model, unused = model.cuda(), self.cfg.find_unused_parameters
        if comm.get_world_size() > 1 and uses_graphs(model, self.settings):
            return Replica(model)
        return create_ddp_model(model, broadcast_buffers=False, find_unused_parameters=unused)

    def build_writer(self) -> EventWriter | None:
        if not comm.is_main_process():
            return None
        if self.cfg.enable_wandb:
            # Pointcept names the run by the last two parts of its path.
            self.cfg.save_path = str(Path(self.cfg.save_path).resolve())
            super().build_writer().close()  # which also starts wandb
        return EventWriter(self.cfg.save_path)

    def build_train_loader(self) -> DataLoader:
        cfg, dataset = self.cfg, build_dataset(self.settings.data.train)
        collate_fn = partial(point_collate_fn, mix_prob=cfg.mix_prob) if cfg.mix_prob else collate
        balance = self.settings.get("class_balance", 0.0)
        return training_loader(dataset, cfg.batch_size_per_gpu, cfg.num_worker_per_gpu, cfg.seed, collate_fn, balance)

    def build_val_loader(self) -> DataLoader | None:
        if not (self.cfg.evaluate and self.scores_itself):
            self.cfg.data.val = self.settings.data.get("val")
            return super().build_val_loader()
        dataset = build_dataset(self.settings.data.val)
        return evaluation_loader(dataset, per_rank(self.settings.batch_size_val), self.cfg.num_worker_per_gpu)

    def build_optimizer(self) -> torch.optim.Optimizer:
        if self.settings.optimizer.type in optimization.OPTIMIZERS:
            # Pointcept's linear probes keep the rules for their frozen backbone.
            frozen = [name for name, each in self.model.named_parameters() if not each.requires_grad]
            trained = [name for name, each in self.model.named_parameters() if each.requires_grad]
            rules = [
                rule
                for rule in self.settings.param_dicts or ()
                if _matches(rule, trained) or not _matches(rule, frozen)
            ]
            return optimization.build_optimizer(Config(self.settings, param_dicts=rules), self.model)
        return super().build_optimizer()

    def build_scheduler(self) -> Any:
        settings, batches = self.settings, len(self.train_loader)
        steps = self.cfg.scheduler.total_steps = optimization.total_steps(settings, batches)  # Hooks read it there.
        if settings.scheduler.type in optimization.SCHEDULERS:
            return optimization.build_scheduler(settings, self.optimizer, batches)
        return build_in(HOST_SCHEDULERS, settings.scheduler, optimizer=self.optimizer, total_steps=steps)

    def build_scaler(self) -> None:
        """The training step has its own."""
