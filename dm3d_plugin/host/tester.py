"""Our evaluation as one of Pointcept's testers."""

from pathlib import Path
from typing import Any

from pointcept.engines.test import TESTERS
from torch import nn

from ..config.load import Config
from ..evaluation.metrics import Results
from ..models import build_model
from ..training.checks import check_settings
from ..training.testing import load_for_testing, score
from .datasets import build_dataset
from .settings import ENGINE, ensure_log, from_host


def load_model(settings: Config) -> nn.Module:
    """Unlike Pointcept's testers, this reads model.safetensors, and never unpickles without restriction."""
    model = build_model(settings.model.to_dict()).cuda()
    load_for_testing(model, settings)
    return model


@TESTERS.register_module()
class DM3DTester:
    """Pointcept's keep only the first sample of a batch, and reuse the predictions of other weights.

    Under Pointcept's own launcher, the results go to test/<name of the weights>/ in `save_path`.
    """

    def __init__(self, cfg: Any, model: nn.Module | None = None) -> None:
        self.settings = from_host(cfg)
        check_settings(self.settings)
        self.out: Path | None = Path(cfg.save_path) / "test" / Path(cfg.weight or "model").stem
        if model is None:
            ensure_log(cfg, Path(cfg.save_path) / "test.log")
        self.model = load_model(self.settings) if model is None else model

    def test(self) -> Results:
        return score(getattr(self.model, "module", self.model), self.settings, build_dataset, self.out, ENGINE)
