"""Pointcept's evaluator, tester and schedule for scenes, fixed, and reporting as the rest of DM3D does."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pointcept.utils.comm as comm
import torch
from pointcept.engines.hooks.builder import HOOKS
from pointcept.engines.hooks.evaluator import SemSegEvaluator
from pointcept.engines.test import TESTERS, SemSegTester
from pointcept.utils.scheduler import SCHEDULERS, OneCycleLR
from torch.utils.data import DataLoader

from ..data.batch import Batch, collate
from ..data.dataset import evaluation_loader, rank_and_world
from ..evaluation.metrics import Results, SceneIoU, scene_results
from ..evaluation.report import format_scores, write_metrics, write_tables
from ..training.testing import per_rank
from .datasets import build_dataset
from .hooks import RunHook
from .settings import ENGINE, PrintableConfig
from .tester import DM3DTester

logger = logging.getLogger(__name__)


@SCHEDULERS.register_module()
class DM3DOneCycleLR(OneCycleLR):
    """With `max_lr=None`, each group peaks at its own rate. Pointcept's overrides `optimizer.lr` and `param_dicts`."""

    def __init__(self, optimizer: Any, max_lr: Any = None, **options: Any) -> None:
        super().__init__(optimizer, max_lr or [group["lr"] for group in optimizer.param_groups], **options)


class _EvenSteps:
    """A rank's batches, and uncounted ones until it has as many as any rank: the evaluator sums after each."""

    def __init__(self, loader: Any, ignore_index: int) -> None:
        self.loader, self.ignore_index = loader, ignore_index

    def __len__(self) -> int:
        return math.ceil(len(self.loader.dataset) / (rank_and_world()[1] * self.loader.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        yield from self.loader
        for _ in range(len(self) - len(self.loader)):
            batch = collate([self.loader.dataset[0]])
            # The loss keeps its labels, without which Pointcept's Lovász loss crashes. Only the counted ones go.
            inverse = batch.setdefault("inverse", torch.arange(len(batch["segment"])))
            batch["origin_segment"] = torch.full_like(inverse, self.ignore_index)
            yield batch


@HOOKS.register_module()
class DM3DSemSegEvaluator(RunHook, SemSegEvaluator):
    """Pointcept's, on batches that shift `inverse` and count no scene twice. Its results reach metrics.json.

    Alone, Pointcept's is wrong for validation batches above 1, and counts some scenes twice on several GPUs.
    """

    def before_train(self) -> None:
        super().before_train()
        config = self.run.config
        if config.evaluate:
            dataset, workers = build_dataset(config.data.val), self.trainer.cfg.num_worker_per_gpu
            loader = evaluation_loader(dataset, per_rank(config.batch_size_val), workers)
            self.trainer.val_loader = _EvenSteps(loader, config.data.ignore_index)
            self.run.monitor.dataset, self.run.monitor.held_out = dataset, True

    def after_epoch(self) -> None:
        run, trainer = self.run, self.trainer
        if not (run.config.evaluate and run.is_milestone):
            return
        self.eval()
        del trainer.comm_info["current_metric_name"]  # or the saver would keep that one score alone
        hits, union, labelled = (
            trainer.storage.history(f"val_{key}").total.astype(int) for key in ("intersection", "union", "target")
        )
        predicted, names = union + hits - labelled, run.config.data.names
        scenes = len(trainer.val_loader.loader.dataset)
        results = scene_results(names, hits.tolist(), labelled.tolist(), predicted.tolist(), scenes)
        run.record({"data": run.config.data.get("description", run.config.data.val.type), **results}, SceneIoU.scores)

    def after_train(self) -> None:
        if self.run.results and comm.is_main_process():
            _report(self.run.metrics(), self.run.folder.path, "after the last epoch")


class _ScoredLoader(DataLoader):
    """Calls `score(name, labels)` for each scene, once the tester has finished it."""

    score: Callable[[str, Any], None]

    def __iter__(self) -> Any:
        for (scene,) in super().__iter__():
            name, labels = scene["name"], scene.get("origin_segment", scene["segment"])
            yield [scene]
            self.score(name, labels)


@TESTERS.register_module()
class DM3DSemSegTester(DM3DTester):
    """Runs Pointcept's SemSegTester, which alone would reuse other weights' predictions, and only log its scores."""

    def __init__(self, cfg: Any, model: torch.nn.Module | None = None, verbose: bool = False) -> None:
        super().__init__(cfg, model)

    def test(self) -> Results:
        with tempfile.TemporaryDirectory() as scratch:
            metric = self._predict(self.out or Path(scratch))
        metric.totals = torch.stack(comm.all_gather(metric.totals)).sum(0)
        if not metric.totals[:-1].any():
            logger.info("The split has no labels, so it gets predictions but no scores.")
            return {}
        results = {**metric.results(), "engine": ENGINE}
        if comm.is_main_process():
            _report(results, self.out, "on the test split, with voting")
        return results

    def _predict(self, folder: Path) -> SceneIoU:
        """Label this rank's scenes into result/ in `folder`, and count them."""
        settings, (rank, world) = deepcopy(self.settings), rank_and_world()
        settings.save_path = str(folder)
        dataset, metric = build_dataset(settings.data.test), SceneIoU(settings.data, torch.device("cpu"))
        shard, workers = range(rank, len(dataset), world), min(1, settings.num_worker or 0)

        def prediction(name: str) -> Path:
            return folder / "result" / f"{name}_pred.npy"

        def score(name: str, labels: Any) -> None:
            metric.add(torch.as_tensor(labels).long(), torch.as_tensor(np.load(prediction(name))), scenes=1)

        for index in shard:
            prediction(dataset.get_data_name(index)).unlink(missing_ok=True)
        loader = _ScoredLoader(dataset, sampler=shard, num_workers=workers, collate_fn=SemSegTester.collate_fn)
        loader.score = score
        model = getattr(self.model, "module", self.model)
        SemSegTester(PrintableConfig(settings.to_dict()), model, loader).test()
        return metric


def _report(results: Results, folder: Path | None, occasion: str) -> None:
    if folder is not None:
        logger.info(f"Wrote {', '.join(map(str, [write_metrics(results, folder), *write_tables(results, folder)]))}")
    logger.info(f"Result {occasion}: {format_scores(results, SceneIoU.scores)} ({results['samples']} scenes)")
