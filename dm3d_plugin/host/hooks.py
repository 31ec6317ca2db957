"""Hooks for DM3DTrainer. Each stands in for one of Pointcept's, and calls what the standalone loop calls."""

import shutil
from typing import Any

import pointcept.utils.comm as comm
from pointcept.engines.hooks import HookBase
from pointcept.engines.hooks.builder import HOOKS

from ..atomic import atomic_path
from ..errors import InputError
from ..training.run import Run
from .weights import renaming


class RunHook(HookBase):
    trainer: Any

    @property
    def run(self) -> Run:
        if not hasattr(self.trainer, "run"):
            raise InputError(f'The hook {type(self).__name__} needs train = dict(type="DM3DTrainer").')
        return self.trainer.run


@HOOKS.register_module()
class DM3DCheckpointLoader(RunHook):
    """Pointcept's unpickles without restriction, and trains on if the file is missing or nothing in it fits."""

    def __init__(self, keywords: str = "", replacement: str | None = None) -> None:
        self.rename = renaming(keywords, replacement)

    def before_train(self) -> None:
        self.run.restore(self.rename)
        self.trainer.start_epoch, self.trainer.best_metric_value = self.run.epoch, self.run.best_value


class _WandbWriter:
    """Each family of scalars has its own axis, since some count steps and others epochs."""

    def __init__(self) -> None:
        import wandb

        self.log = wandb.log
        for family in ("params", "train_batch", "train", "val", "deformation"):
            wandb.define_metric(f"{family}/*", step_metric=self._axis(family))

    @staticmethod
    def _axis(family: str) -> str:
        return "Epoch" if family in ("train", "val", "deformation") else "Iter"

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self.log({tag: value, self._axis(tag.partition("/")[0]): step})


@HOOKS.register_module()
class DM3DInformationWriter(RunHook):
    """Pointcept's waits for the GPU at every step."""

    def before_train(self) -> None:
        if self.trainer.cfg.enable_wandb and comm.is_main_process():
            self.run.writers.append(_WandbWriter())

    def after_step(self) -> None:
        info = self.trainer.comm_info
        self.run.note_step(info["model_output_dict"]["loss"], info["input_dict"])

    def after_epoch(self) -> None:
        self.run.progress.end_epoch()


@HOOKS.register_module()
class DM3DEvaluator(RunHook):
    """Pointcept's count some samples twice on several GPUs, and score a batch of shapes as one."""

    def after_epoch(self) -> None:
        run = self.run
        if run.is_milestone and run.evaluator is not None:
            run.evaluate()
            name = run.evaluator.scores[0]
            self.trainer.comm_info.update(current_metric_name=name, current_metric_value=run.results[name])


@HOOKS.register_module()
class DM3DCheckpointSaver(RunHook):
    """Writes model.safetensors and metrics.json too, and every file atomically.

    With `save_freq`, every so many of its checkpoints are also kept, as epoch_N.pth.
    """

    def __init__(self, save_freq: int | None = None) -> None:
        self.save_freq = save_freq

    def after_epoch(self) -> None:
        run, info = self.run, self.trainer.comm_info
        if not run.is_milestone:
            return
        if run.evaluator is None and "current_metric_name" in info:  # from one of Pointcept's evaluators
            name = info["current_metric_name"]
            run.record({name: float(info["current_metric_value"])}, (name,))
        run.save()
        if self.save_freq and run.epoch % (self.save_freq * run.config.eval_interval) == 0 and comm.is_main_process():
            with atomic_path(run.folder.last_checkpoint.with_name(f"epoch_{run.epoch}.pth")) as copy:
                shutil.copyfile(run.folder.last_checkpoint, copy)
        self.trainer.best_metric_value = run.best_value

    def after_train(self) -> None:
        self.run.finish()
