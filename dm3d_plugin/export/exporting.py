"""Tracing a model, writing the file, and checking the file against the model."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from ..atomic import atomic_path
from ..data import files
from ..data.samples import RETURN_NAMES, as_sample
from ..errors import InputError
from ..models.card import CARD_KEY
from ..models.tasks import MASKED_LOGIT
from ..ops import use_backend
from ..ops.substitution import substitute
from ..prediction.inputs import card_of, finite, model_input
from .formats import FORMATS, Runner
from .grids import GRID_SUBSTITUTES
from .operators import SUBSTITUTES
from .pipeline import Pipeline
from .scene_pipeline import ScenePipeline

OLDEST_TORCH = "2.11"
TRACED_POINTS, CHECKED_POINTS = 1500, (700, 3000)
TOLERANCE = 1e-3  # of the largest logit


@dataclass
class ExportReport:
    inputs: dict[str, str]  # each name's type and shape
    output: dict[str, str]
    runtime: str  # in which the file was checked
    errors: dict[int, float]  # by the number of points: the largest difference, as a fraction of the largest logit


@dataclass
class Example:
    cloud: files.Cloud
    inputs: dict[str, np.ndarray]


def export(model: nn.Module, path: str | Path, float64: bool = False) -> ExportReport:
    """Write `model`, from `load`, to an `.onnx` or `.pt2` file, which appears only once it has passed its check.

    With `float64`, the file takes its coordinates in that type.
    """
    path, card = Path(path), card_of(model)
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format from the name {path.name}: end it in {' or '.join(FORMATS)}.")
    if torch.__version__ < OLDEST_TORCH:
        raise InputError(f"Export needs torch {OLDEST_TORCH} or later, for its loops; this is {torch.__version__}.")
    file_format = FORMATS[path.suffix.lower()]()
    pipeline = (Pipeline if card.is_for_objects else ScenePipeline)(
        copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
    )
    dtype = np.dtype(np.float64 if float64 else np.float32)
    traced, *others = (_example(pipeline, size, dtype) for size in (TRACED_POINTS, *CHECKED_POINTS))
    with use_backend("torch"), atomic_path(path) as temporary:
        expected = [_ordinary_logits(pipeline, example) for example in others]
        program = _trace(pipeline, traced)
        file_format.write(
            program,
            temporary,
            pipeline.model.logits_key,
            replace(card.without_probes(), training_files=None).metadata()[CARD_KEY],
        )
        run = file_format.open(temporary)
        errors = {len(each.cloud): _check(run, each, logits) for each, logits in zip(others, expected, strict=True)}
    return ExportReport(
        {name: _describe(array) for name, array in others[0].inputs.items()},
        {pipeline.model.logits_key: _describe(expected[0])},
        file_format.runtime,
        errors,
    )


def _example(pipeline: Pipeline | ScenePipeline, size: int, dtype: np.dtype) -> Example:
    """A random ellipsoid, off the origin and of no usual size, with every feature that a model can read."""
    random = np.random.default_rng(size)
    normal = random.normal(size=(size, 3)).astype(np.float32)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    unit = 2 * pipeline.labeller.cell if isinstance(pipeline, ScenePipeline) else 1
    coord = (unit * (normal * random.uniform(2, 8, 3) + random.uniform(-20, 20, 3))).astype(dtype)
    color = random.integers(256, size=(size, 3), dtype=np.uint8)
    fields = {"strength": random.random(size), **{name: random.integers(1, 4, size) for name in RETURN_NAMES}}
    cloud = files.Cloud(coord.astype(np.float64), color, normal, fields)
    inputs, sample = {"coord": coord}, as_sample(cloud, pipeline.feature_keys)
    if unknown := set(pipeline.feature_keys) - set(sample):
        raise InputError(f"Cannot export a model that reads the feature {', '.join(sorted(unknown))}.")
    if pipeline.feature_keys:
        inputs["feat"] = np.concatenate([sample[key] for key in pipeline.feature_keys], 1)
    if pipeline.categories:
        inputs["cls_token"] = random.integers(pipeline.categories, size=1)
    return Example(cloud, inputs)


def _ordinary_logits(pipeline: Pipeline | ScenePipeline, example: Example) -> np.ndarray:
    """What `dm3d predict` computes: neither the pipeline's steps nor the substituted operators take part."""
    if isinstance(pipeline, ScenePipeline):
        logits, rows = pipeline.labeller.tile_logits(as_sample(example.cloud, pipeline.feature_keys))
        return logits.numpy()[rows]
    batch = model_input(pipeline.model, example.cloud)
    if pipeline.categories:
        batch["cls_token"] = torch.from_numpy(example.inputs["cls_token"])
    return finite(pipeline.model(batch)[pipeline.model.logits_key]).numpy()


def _trace(pipeline: Pipeline | ScenePipeline, example: Example) -> ExportedProgram:
    inputs = {name: torch.from_numpy(array) for name, array in example.inputs.items()}
    # DYNAMIC fails if anything ties the graph to the traced count.
    shapes = {name: None if name == "cls_token" else {0: torch.export.Dim.DYNAMIC} for name in inputs}
    with substitute(SUBSTITUTES | GRID_SUBSTITUTES):
        return torch.export.export(pipeline, (inputs.pop("coord"),), inputs, dynamic_shapes=shapes, strict=False)


def _check(run: Runner, example: Example, expected: np.ndarray) -> float:
    actual, scale = run(example.inputs), np.abs(expected[expected != MASKED_LOGIT]).max()
    error = float(np.abs(actual - expected).max() / scale) if actual.shape == expected.shape else np.inf
    if not error <= TOLERANCE:
        raise InputError(
            f"On {len(example.cloud):,} points, the exported logits differ from the model's by {error:.1e} of the "
            f"largest, and {TOLERANCE:.0e} is allowed. Nothing was written."
        )
    return error


def _describe(array: np.ndarray) -> str:
    rows = "points" if len(array) > 1 else "1"
    return f"{array.dtype} [{', '.join([rows, *map(str, array.shape[1:])])}]"
