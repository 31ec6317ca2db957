"""A run's folder: what it holds, and who may write there."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..atomic import atomic_path
from ..config.load import format_config
from ..errors import InputError

# What a run's results consist of. A start that failed leaves only a config and a log, and so blocks nothing.
RESULTS = ("metrics.json", "model.safetensors", "model/*.pth")
BY_PRODUCTS = ("events.out.tfevents.*", "per_class.csv", "confusion.csv", "confusion.png", "predictions.png")
SPLIT_RECORD = "split.json"
CONFIG_HEADER = "# The resolved config of the run in this folder.\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.weights = self.path / "model.safetensors"
        self.last_checkpoint = self.path / "model" / "model_last.pth"
        self.best_checkpoint = self.path / "model" / "model_best.pth"
        self.earlier_results = self._find(BY_PRODUCTS + RESULTS)

    def _find(self, patterns: tuple[str, ...]) -> list[Path]:
        found = (path for pattern in patterns for path in self.path.glob(pattern))
        return [path for path in found if not path.name.startswith(".")]

    def holds_results(self) -> bool:
        return bool(self._find(RESULTS))

    def check_for_training(self, config: Mapping[str, Any]) -> None:
        """Refuse to replace results unasked, and to resume where no run was started."""
        results, start = self._find(RESULTS), config.get("weight")
        if start is not None and not Path(start).is_file():
            raise InputError(f"There is no weights file at {start}.")
        if config.get("resume") and config.get("overwrite"):
            raise InputError("--resume and --overwrite exclude each other.")
        if config.get("resume"):
            if not (self.path / "config.py").is_file() and not self.last_checkpoint.parent.is_dir():
                raise InputError(f"There is no run to resume in {self.path}.")
            if not self.last_checkpoint.is_file() and self._find(("*.png", "*.csv")):
                raise InputError(f"{self.path} holds a finished run's results, but no checkpoint to resume from.")
        elif results and not config.get("overwrite"):
            raise InputError(
                f"{self.path} holds an earlier run's results. Name another folder with --out, "
                "continue that run with --resume, or replace it with --overwrite."
            )
        elif start is not None and any(path.samefile(start) for path in results):
            raise InputError(f"--overwrite would delete {start}, the weights to start from. Name another --out.")

    def check_for_testing(self, overwrite: bool) -> None:
        if self._find(RESULTS[1:]):
            raise InputError(f"{self.path} is a training run's folder. Name another with --out.")
        if self.holds_results() and not overwrite:
            raise InputError(f"{self.path} holds earlier results. Name another folder with --out, or add --overwrite.")

    def clear(self) -> None:
        """Delete an earlier run's results, and nothing else."""
        for path in self.earlier_results:
            path.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        """Delete what `atomic_path` leaves behind when its process is killed."""
        for path in (*self.path.glob(".*.[0-9]*.tmp.*"), *self.path.glob("model/.*.[0-9]*.tmp.*")):
            path.unlink()

    def write_config(self, config: Mapping[str, Any]) -> None:
        held_out, record = config["data"].get("train", {}).get("held_out"), self.path / SPLIT_RECORD
        if held_out is not None and record.exists() and not (self.path / "config.py").exists():
            raise InputError(f"The run's own split would replace {record}. Name another folder with --out.")
        with atomic_path(self.path / "config.py") as path:
            text = format_config({**config, "resume": False, "overwrite": False})
            path.write_text(CONFIG_HEADER + text, encoding="utf-8")
        if held_out is not None:
            with atomic_path(record) as path:
                path.write_text(json.dumps({"held_out": held_out}, indent=2))

    def check_config_is_ours(self) -> None:
        """Refuse to write over a config.py that no run wrote."""
        path = self.path / "config.py"
        if path.is_file() and not path.read_bytes().startswith(CONFIG_HEADER.strip().encode()):
            raise InputError(f"The run's own config would replace {path}. Name another folder with --out.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep a second run out of the folder. The lock ends with the process, however that ends."""
        (self.path / "model").mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing to {self.path}. Name another folder with --out.") from None
        with held:
            yield
