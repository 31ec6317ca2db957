"""Starts training or testing through Pointcept's launcher, on one GPU or on several machines."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import active_children
from pathlib import Path
from typing import Any

import pointcept.utils.comm as comm
import torch
from pointcept.engines.defaults import default_setup
from pointcept.engines.launch import launch
from pointcept.engines.test import TESTERS
from pointcept.engines.train import TRAINERS
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from ..config.host_recipes import SCENE_BACKBONE
from ..config.imports import import_custom
from ..config.load import Config, has_dm3d_trainer
from ..errors import InputError
from ..training.checks import check_settings
from ..training.folder import RunFolder
from .datasets import build_dataset
from .registration import build_in
from .settings import PrintableConfig, from_host, share_log
from .tester import DM3DTester, load_model


@dataclass
class Cluster:
    """The arguments of Pointcept's launcher."""

    num_gpus: int = 1  # on each machine
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    def launch(self, worker: Callable[..., None], config: Config, *arguments: Any) -> None:
        world = self.num_gpus * self.num_machines
        if world > 1 and self.num_gpus > torch.cuda.device_count():
            raise InputError(f"--num-gpus is {self.num_gpus}, but this machine has {torch.cuda.device_count()}.")
        if self.num_machines > 1 and self.dist_url == "auto":
            raise InputError("Several machines need --dist-url tcp://HOST:PORT, the address of the first.")
        earlier, payload = set(active_children()), (config.to_dict(), *arguments)
        try:
            launch(worker, self.num_gpus, self.num_machines, self.machine_rank, self.dist_url, payload)
        except ProcessRaisedException as error:
            raise _mendable(error) or error from None
        except ProcessExitedException as error:  # killed, perhaps for want of memory
            raise InputError(f"A rank has died ({error}). Its last checkpoint, if any, is intact.") from None
        finally:  # After a SIGTERM to this process alone, its ranks would train on.
            for rank in set(active_children()) - earlier if world > 1 else ():
                rank.terminate()
                rank.join()


def _mendable(error: ProcessRaisedException) -> Exception | None:
    """A rank's error arrives as the text of its traceback."""
    _, is_bad_input, message = str(error).rpartition(f"\n{InputError.__module__}.InputError: ")
    if is_bad_input:
        return InputError(message.strip())
    failure = re.search(r"^\w+Error: \[Errno (\d+)\] (.*)\s*\Z", str(error), re.MULTILINE)
    return OSError(int(failure[1]), failure[2]) if failure else None


def _set_up(config: dict[str, Any]) -> PrintableConfig:
    """What Pointcept's own tools do to a config on each rank."""
    world = comm.get_world_size()
    import_custom(config)
    if has_dm3d_trainer(config):
        check_settings(Config(config), world)
    else:
        config["data"]["train"]["loop"] = config["epoch"] // config["eval_epoch"]
    for key in ("batch_size_val", "batch_size_test"):  # Pointcept insists on even shares
        config[key] = config[key] and max(1, config[key] // world) * world
    return default_setup(PrintableConfig(config))


def train_worker(config: dict[str, Any], first_line: str) -> None:
    """One rank of a training run."""
    folder = RunFolder(config["save_path"])
    share_log(folder.path / "train.log", config["resume"], first_line)
    if not has_dm3d_trainer(config):  # Pointcept's own trainers neither clear the folder nor find the checkpoint.
        if config["resume"] and folder.last_checkpoint.is_file():
            config["weight"] = str(folder.last_checkpoint)
        if config.get("overwrite") and comm.is_main_process():
            folder.clear()
            folder.write_config(config)
    cfg = _set_up(config)
    if not has_dm3d_trainer(config) and config["model"].get("backbone", {}).get("type") == SCENE_BACKBONE:
        for split in config["data"]["train"].get("datasets") or [config["data"]["train"]]:
            build_dataset(split)  # which names a wrong folder, where Pointcept's trainers fail in their sampler
    build_in(TRAINERS, cfg.train, cfg=cfg).train()


def test_worker(config: dict[str, Any], first_line: str, out: Path | None) -> None:
    """One rank of a test. Without `out`, the results are only logged."""
    share_log(out and out / "test.log", False, first_line)
    with tempfile.TemporaryDirectory() as scratch:  # Pointcept's testers would reuse predictions found in `save_path`.
        cfg = _set_up({**config, "save_path": str(out or scratch)})
        tester = build_in(TESTERS, cfg.test, cfg=cfg, model=load_model(from_host(cfg)))
        if isinstance(tester, DM3DTester):
            tester.out = out
        tester.test()
