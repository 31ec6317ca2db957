"""What is measured: a config of ours or of Pointcept's, or a registered backbone on its own."""

import inspect
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..building import require_count
from ..config.load import Config, configs_folder, find_config, format_config, read_config
from ..config.overrides import load_config, parse_options
from ..data.batch import feature_width
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models import MODELS, build_model
from ..models.criteria import LOSSES
from ..training.step import AMP_DTYPES
from . import baselines, dgcnn  # noqa: F401
from .inputs import Inputs
from .measuring import describe_error

PEERS = {"ptv3": "scannet/semseg-pt-v3m1-0-base", "spunet": "scannet/semseg-spunet-v1m1-0-base"}
RUNTIME = configs_folder() / "_base_" / "dm3d_runtime.py"
CHOICES: dict[str, tuple[Any, ...]] = {
    "compile": ("auto", True, False),
    "cuda_graphs": (True, False),
    "enable_amp": (True, False),
    "amp_dtype": tuple(AMP_DTYPES),
}
SETTINGS = ("model", *CHOICES, "batch_size", "augment", "optimizer", "param_dicts", "clip_grad")
DGCNN = "dgcnn"
BARE = "BareBackbone"
REQUIRED_ARGUMENTS = {"in_channels": 6, "num_classes": 20}  # for a bare backbone that has no defaults for them


class BareBackbone(nn.Module):
    """A backbone with no head. Its loss is the mean square of its features."""

    def __init__(self, backbone: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone = build_model(backbone)
        self.capturable = getattr(self.backbone, "capturable", False)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        output = self.backbone(batch)
        features = output if isinstance(output, Tensor) else output["feat"]
        return {"loss": features.float().square().mean()} if self.training else {"feat": features}


@dataclass
class Subject:
    name: str
    config: Config = field(default_factory=Config)
    notes: list[str] = field(default_factory=list)  # how it differs from what its name says
    obstacle: str | None = None  # why it cannot run at all

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.config.model.to_dict()
        return BareBackbone(model["backbone"]) if model["type"] == BARE else build_model(model)

    @property
    def classifies(self) -> bool:
        return "Classifier" in self.config.model.type

    def inputs(self, kind: str | None = None) -> Inputs:
        """`kind` overrides the one that the config suggests."""
        given, transforms = _backbone_of(self.config), self.config.data.train.get("transform") or ()
        backbone = {**_default_arguments(given["type"]), **given}
        reads_objects = self.classifies or backbone["type"] == "DM3D-v1m1" or "Part" in self.config.model.type
        grids = [each["grid_size"] for each in (*transforms, backbone) if isinstance(each.get("grid_size"), float)]
        features = sum(map(feature_width, feature_keys(transforms)))
        return Inputs(
            kind=kind or ("objects" if reads_objects else "rooms"),
            grid_size=grids[0] if grids else 0.02,
            features=features if self.config.augment and features else backbone.get("in_channels", 3),
            classes=self.config.data.get("num_classes") or 1,
        )


def load_subjects(names: Sequence[str], options: Sequence[str], device: torch.device) -> list[Subject]:
    """`options` are KEY=VALUE for every subject, or WHO:KEY=VALUE for the one with that name or place, from 1."""
    own: list[list[str]] = [[] for _ in names]
    for option in options:
        key, equals, value = option.partition("=")
        who, _, key = key.rpartition(":")
        places = [place for place, name in enumerate(names) if who in ("", name, str(place + 1))]
        if not places:
            raise InputError(f"The option {option!r} is for {who!r}, but the subjects are {', '.join(names)}.")
        if equals and key.partition(".")[0] not in SETTINGS:
            raise InputError(f"Setting {key} would change nothing: the benchmark reads {', '.join(SETTINGS)}.")
        for place in places:
            own[place].append(key + equals + value)
    subjects = [_load(name, pairs, device) for name, pairs in zip(names, own, strict=True)]
    short = [Path(name).stem if name.endswith(".py") else name for name in names]
    for place, (subject, name) in enumerate(zip(subjects, short, strict=True), 1):
        subject.name = name if short.count(name) == 1 else f"{name} ({place})"
    return subjects


def _load(name: str, options: list[str], device: torch.device) -> Subject:
    """A wrong name or option is refused. What this machine lacks becomes the subject's `obstacle`."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            path = _locate(name, Path(scratch))
        except ImportError as error:
            return Subject(name, obstacle=describe_error(error))
        try:
            read_config(path)
        except InputError as error:  # such as a config that inherits from an absent Pointcept
            return Subject(name, obstacle=describe_error(error))
        config = Config({**read_config(RUNTIME), **load_config(path, parse_options(options))})
    _check_settings(config)
    config.data.setdefault("train", Config())
    subject = Subject(name, config, [f"with {' '.join(options)}"] if options else [])
    if not set(_types(config.model)) <= {BARE, *MODELS, *LOSSES}:
        try:
            baselines.import_host()
        except ImportError as error:
            subject.obstacle = describe_error(error)
            return subject
    backbone = _backbone_of(config)
    subject.notes += baselines.do_without_flash(backbone, _default_arguments(backbone["type"]), device)
    return subject


def _check_settings(config: Config) -> None:
    require_count("batch_size", config.batch_size)
    for key, choices in CHOICES.items():
        if config[key] not in choices:
            raise InputError(f"{key} must be one of {', '.join(map(str, choices))}, not {config[key]!r}.")


def _locate(name: str, scratch: Path) -> Path:
    """The config file that a name stands for. That of a bare backbone is written in `scratch`."""
    if name == DGCNN:
        model = {"backbone": {"_delete_": True, "type": "DM3DBaselineDGCNN"}}
        return _written({"_base_": [str(find_config("modelnet40"))], "model": model}, scratch)
    if name not in MODELS:
        try:
            return find_config(name)
        except InputError as error:
            unknown = InputError(
                f"{error} Nor is it {DGCNN}, {', '.join(PEERS)}, a registered backbone, or a config inside Pointcept, "
                f"such as {PEERS['ptv3']}."
            )
        try:
            host = baselines.import_host()
        except ImportError:
            if name in PEERS or ("-v" in name and not name.endswith(".py")):  # as in Pointcept's names: PT-v3m1
                raise
            raise unknown from None
        theirs = host.POINTCEPT_ROOT / "configs" / f"{PEERS.get(name, name).removesuffix('.py')}.py"
        if theirs.is_file():
            return theirs
        if _class_of(name) is None:
            raise unknown
    required = {key for key, default in _parameters(name).items() if default is inspect.Parameter.empty}
    backbone = {"type": name} | {key: value for key, value in REQUIRED_ARGUMENTS.items() if key in required}
    config = {"_base_": [str(RUNTIME)], "model": {"type": BARE, "backbone": backbone}, "data": {}}
    return _written(config, scratch)


def _written(config: Mapping[str, Any], scratch: Path) -> Path:
    (scratch / "model.py").write_text(format_config(config), encoding="utf-8")
    return scratch / "model.py"


def _backbone_of(config: Config) -> Config:
    return config.model.get("backbone") or config.model


def _types(node: Any) -> Iterator[str]:
    """The registered names in a model's config. A block's own choices, such as its fusion's type, are lower-case."""
    if isinstance(node, dict):
        if not str(node.get("type", "none")).islower():
            yield node["type"]
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from _types(child)


def _class_of(name: str) -> type | None:
    return MODELS.get(name) or baselines.import_host().registration.HOST_MODELS.module_dict.get(name)


def _parameters(name: str) -> dict[str, Any]:
    kind = _class_of(name)
    return {key: each.default for key, each in inspect.signature(kind).parameters.items()} if kind else {}


def _default_arguments(name: str) -> dict[str, Any]:
    return {key: default for key, default in _parameters(name).items() if default is not inspect.Parameter.empty}
