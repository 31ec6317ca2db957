"""Writing a model, with its preprocessing, as an ONNX or `torch.export` file that runs without this package."""

from .exporting import ExportReport, export

__all__ = ["ExportReport", "export"]
