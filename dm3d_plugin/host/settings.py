"""Passes configs and log messages between Pointcept and us."""

import logging
from pathlib import Path
from typing import Any

import pointcept.utils.comm as comm
from pointcept.utils.config import Config as HostConfig
from pointcept.utils.logger import get_root_logger

from ..config.load import Config, format_config
from ..config.overrides import settle
from ..training.log import open_log

ENGINE = "pointcept"
# What Pointcept's set-up adds to a config.
DERIVED = ("num_worker_per_gpu", "batch_size_per_gpu", "batch_size_val_per_gpu", "batch_size_test_per_gpu")


class PrintableConfig(HostConfig):
    """Pointcept's `pretty_text` fails on text with a quotation mark, such as a path or a class name."""

    @property
    def pretty_text(self) -> str:
        return format_config(self._cfg_dict.to_dict())


def from_host(cfg: HostConfig) -> Config:
    return settle({key: value for key, value in cfg._cfg_dict.to_dict().items() if key not in DERIVED})


def share_log(path: Path | None, append: bool, first_line: str) -> None:
    """Send our messages and Pointcept's to one log, which only the first rank writes."""
    main = comm.is_main_process()
    ours = open_log(path if main else None, append, quiet=not main)
    ours.info(first_line)
    theirs = get_root_logger()
    theirs.handlers, theirs.filters = ours.handlers, [_is_news]
    theirs.setLevel(ours.level)


def ensure_log(cfg: Any, path: Path) -> None:
    """Open the log, unless our launcher has."""
    if not isinstance(cfg, PrintableConfig):
        share_log(path, cfg.resume, "Engine: pointcept, started by its own launcher")


def _is_news(record: logging.LogRecord) -> bool:
    """The config is in config.py already, and the trainer's list of what it is building says nothing."""
    return not record.getMessage().startswith(("Config:", "=> ", "Totally 0 x"))
