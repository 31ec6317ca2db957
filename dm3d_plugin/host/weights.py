"""Lets Pointcept's own trainers and testers take our weights, which their `torch.load` of a checkpoint cannot read.

These subclasses take their parents' names in the registries. With any other weights and models, they do nothing new.
"""

from typing import Any

from pointcept.engines.defaults import create_ddp_model
from pointcept.engines.hooks.builder import HOOKS
from pointcept.engines.hooks.misc import CheckpointLoader
from pointcept.engines.test import TESTERS, TesterBase
from pointcept.models import build_model
from torch import nn

from ..errors import InputError
from ..models.weights import Rename, load_weights


def renaming(keywords: str, replacement: str | None) -> Rename:
    """What Pointcept's loader does to each name. It sees them with DDP's prefix."""
    new = keywords if replacement is None else replacement
    return lambda name: f"module.{name}".replace(keywords, new, 1).removeprefix("module.")


def _is_safetensors(weight: Any) -> bool:
    return str(weight).lower().endswith(".safetensors")


@HOOKS.register_module("CheckpointLoader", force=True)
class DM3DAwareCheckpointLoader(CheckpointLoader):
    """It also starts a DM3D backbone from any file, since Pointcept's would train on if nothing fitted."""

    def before_train(self) -> None:
        cfg = self.trainer.cfg
        if cfg.resume and _is_safetensors(cfg.weight):
            raise InputError(f"{cfg.weight} holds no optimiser, so it cannot resume a run. Use model/model_last.pth.")
        is_ours = str(cfg.model.get("backbone", {}).get("type")).startswith("DM3D")
        if not (_is_safetensors(cfg.weight) or (is_ours and cfg.weight and not cfg.resume)):
            return super().before_train()
        rename = renaming(self.keywords, self.replacement)
        report = load_weights(self.trainer.model, cfg.weight, partial=not self.strict, rename=rename)
        self.trainer.logger.info(f"Starting from {cfg.weight}. {report}")


class _ReadsSafetensors(TesterBase):
    def build_model(self) -> nn.Module:
        if not _is_safetensors(self.cfg.weight):
            return super().build_model()
        model = build_model(self.cfg.model)
        load_weights(model, self.cfg.weight)
        unused = self.cfg.find_unused_parameters
        return create_ddp_model(model.cuda(), broadcast_buffers=False, find_unused_parameters=unused)


for _name, _tester in list(TESTERS.module_dict.items()):
    if issubclass(_tester, TesterBase) and _tester.build_model is TesterBase.build_model:
        TESTERS.register_module(_name, force=True, module=type(_tester.__name__, (_tester, _ReadsSafetensors), {}))
