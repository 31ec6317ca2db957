"""The two kinds of file: how a traced program is written to each, and how the file is run."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from ..errors import InputError
from ..models.card import CARD_KEY

OPSET = 18

Runner = Callable[[Mapping[str, np.ndarray]], np.ndarray]


class TorchFormat:
    runtime = "PyTorch"

    def write(self, program: ExportedProgram, path: Path, output: str, card: str) -> None:
        for module in program.graph_module.modules():
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # holds this machine's paths
        with _quiet():
            torch.export.save(program, path, extra_files={CARD_KEY: card})

    def open(self, path: Path) -> Runner:
        """Only for a file that was just written: `torch.export.load` unpickles."""
        module = torch.export.load(path).module()

        @torch.no_grad()
        def run(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
            tensors = {name: torch.from_numpy(each) for name, each in inputs.items()}
            return module(tensors.pop("coord"), **tensors).numpy()

        return run


class OnnxFormat:
    runtime = "ONNX Runtime"

    def __init__(self) -> None:
        if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
            raise InputError(f"Writing ONNX needs the `export` extra: pip install {' '.join(missing)}")

    def write(self, program: ExportedProgram, path: Path, output: str, card: str) -> None:
        import onnx

        with _quiet():
            converted: Any = torch.onnx.export(
                program,  # type: ignore[arg-type]
                output_names=[output],
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
                optimize=False,
                verbose=False,
            )
            _simplify(converted.model)
        converted.rename_axes({converted.model.graph.inputs[0].shape[0]: "points"})
        converted.model.metadata_props[CARD_KEY] = card
        converted.save(path, external_data=False)
        onnx.checker.check_model(path)

    def open(self, path: Path) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]


def _simplify(model: Any) -> None:
    """Not with the converter's own optimiser, whose rewrites take `x + 1e-8` for `x`: the decoder would give NaN."""
    from onnx_ir.passes import common
    from onnxscript.optimizer import fold_constants

    common.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.DeduplicateInitializersPass()(model)
    common.OutputFixPass()(model)
    common.NameFixPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths


def _stable_sort(self: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> tuple[Any, Any]:
    """ONNX's TopK puts equal values in the order of their indices."""
    from onnxscript import opset18 as op

    size: Any = op.Shape(self, start=dim, end=dim + 1 or None)
    return op.TopK(self, size, axis=dim, largest=descending, sorted=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """The writers warn of torchvision's absence, of empty lists, of what they do not fold, and of deprecations."""
    levels = {
        logger: logger.level
        for logger in map(logging.getLogger, ("torch.onnx", "torch._export", "onnxscript", "onnx_ir"))
    }
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


FORMATS: dict[str, Callable[[], OnnxFormat | TorchFormat]] = {".onnx": OnnxFormat, ".pt2": TorchFormat}
