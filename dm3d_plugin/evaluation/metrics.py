"""One metric for each kind of task. Each adds up counts on the device, so that batches and ranks simply sum."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..data.batch import Batch, per_point
from ..errors import InputError
from ..models.autoencoder import nearest_squared

Results = dict[str, Any]  # what metrics.json holds: fractions, and a `per_class` list of rows
Output = Mapping[str, torch.Tensor]


class Metric:
    """Built from a config's `data` section. A task names its metric by its key in METRICS."""

    scores: tuple[str, ...]  # the headline keys of the results; the first picks the best epoch
    totals: torch.Tensor

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        self.names = list(data["names"])

    def update(self, batch: Batch, output: Output) -> None:
        """Add a batch to `totals`, without waiting for the device."""
        raise NotImplementedError

    def results(self) -> Results:
        raise NotImplementedError

    def illustrate(self, results: Results, predict: Any, dataset: Any, folder: Path, title: str) -> list[Path]:
        """Write pictures and return their paths. `predict(sample)` gives the model's output for one of `dataset`."""
        return []


def count_pairs(rows: torch.Tensor, columns: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """How often each (row, column) occurs; negative ones are left out. Unlike bincount, it never synchronises."""
    valid = (rows >= 0) & (columns >= 0)
    counts = rows.new_zeros(shape[0] * shape[1])
    return counts.index_add_(0, (rows * shape[1] + columns) * valid, valid.long()).view(shape)


def class_rows(names: list[str], samples: torch.Tensor, score: str, sums: torch.Tensor) -> list[dict[str, Any]]:
    """Each class's mean score, or None where it has no samples."""
    return [
        {"name": name, "samples": int(count), score: total / count if count else None}
        for name, count, total in zip(names, samples.tolist(), sums.tolist(), strict=True)
    ]


def class_mean(rows: list[dict[str, Any]], score: str) -> float:
    present = [row[score] for row in rows if row[score] is not None]
    return sum(present) / len(present)


class Accuracy(Metric):
    """Overall and mean-class accuracy, and the confusion matrix (a row for each true class)."""

    scores = ("accuracy", "mean_class_accuracy")

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(data, device)
        self.totals = torch.zeros(len(self.names), len(self.names), dtype=torch.int64, device=device)

    def update(self, batch: Batch, output: Output) -> None:
        self.totals += count_pairs(batch["category"], output["cls_logits"].argmax(1), (len(self.names),) * 2)

    def results(self) -> Results:
        confusion = self.totals.cpu()
        rows = class_rows(self.names, confusion.sum(1), "accuracy", confusion.diagonal())
        return {
            "accuracy": int(confusion.trace()) / int(confusion.sum()),
            "mean_class_accuracy": class_mean(rows, "accuracy"),
            "samples": int(confusion.sum()),
            "per_class": rows,
            "confusion_matrix": confusion.tolist(),
        }

    def illustrate(self, results: Results, predict: Any, dataset: Any, folder: Path, title: str) -> list[Path]:
        from ..viz.scores import draw_confusion

        return [draw_confusion(results["confusion_matrix"], self.names, folder / "confusion.png", title)]


class PartIoU(Metric):
    """A shape's IoU is the mean over its category's parts; a part in neither label nor prediction scores 1."""

    scores = ("instance_miou", "class_miou")
    PICTURED_SHAPES = 8

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(data, device)
        self.categories = list(data["category_names"])
        owns = torch.zeros(len(self.categories), len(self.names), dtype=torch.bool)
        for category, parts in enumerate(data["category_parts"]):
            owns[category, list(parts)] = True
        self.owns = owns.to(device)  # [categories, parts]
        self.totals = torch.zeros(len(self.categories), 2, dtype=torch.float64, device=device)  # Σ IoU, shapes

    def label_points(self, batch: Batch, output: Output) -> torch.Tensor:
        """The likeliest part among those of each shape's category: [N]."""
        allowed = per_point(self.owns[batch["cls_token"]], batch)
        return output["seg_logits"].masked_fill(~allowed, -torch.inf).argmax(1)

    def update(self, batch: Batch, output: Output) -> None:
        category, truth, predicted = batch["cls_token"], batch["segment"], self.label_points(batch, output)
        shape = per_point(torch.arange(len(category), device=category.device), batch).where(truth >= 0, -1)
        size = (len(category), len(self.names))
        overlap = count_pairs(shape, truth.where(truth == predicted, -1), size)
        union = count_pairs(shape, truth, size) + count_pairs(shape, predicted, size) - overlap
        owned = self.owns[category]
        iou = ((overlap.double() / union).where(union > 0, 1.0) * owned).sum(1) / owned.sum(1)
        self.totals.index_add_(0, category, torch.stack([iou, torch.ones_like(iou)], dim=1))

    def results(self) -> Results:
        sums, shapes = self.totals.cpu().unbind(1)
        rows = class_rows(self.categories, shapes, "miou", sums)
        return {
            "instance_miou": float(sums.sum() / shapes.sum()),
            "class_miou": class_mean(rows, "miou"),
            "samples": int(shapes.sum()),
            "per_class": rows,
        }

    def illustrate(self, results: Results, predict: Any, dataset: Any, folder: Path, title: str) -> list[Path]:
        """The first shape of each category, then the second, and so on: none is picked for its score."""
        from ..viz.scores import LabelledCloud, draw_labels

        seen = [0] * len(self.categories)
        turns = []
        for index in range(len(dataset)):
            category = int(dataset[index]["cls_token"])
            turns.append((seen[category], category, index))
            seen[category] += 1
        clouds = []
        for _, category, index in sorted(turns)[: self.PICTURED_SHAPES]:
            batch, output = predict(dataset[index])
            arrays = [x.cpu().numpy() for x in (batch["coord"], batch["segment"], self.label_points(batch, output))]
            clouds.append(LabelledCloud(self.categories[category], *arrays))
        return [draw_labels(clouds, folder / "predictions.png", title)]


class Reconstruction(Metric):
    """How near the masked patches' predicted points lie to their true ones, averaged over the clouds."""

    scores = ("f_score", "chamfer_distance")
    NEAR = 0.05  # within this distance, a point counts for the F-score's precision or recall

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        self.totals = torch.zeros(3, dtype=torch.float64, device=device)  # Σ F-score, Σ Chamfer distance, clouds

    def update(self, batch: Batch, output: Output) -> None:
        squared = torch.stack(nearest_squared(output["predicted_patches"], output["true_patches"])).flatten(2).double()
        precision, recall = (squared < self.NEAR**2).double().mean(2)
        f_score = 2 * precision * recall / (precision + recall).clamp(min=1e-12)
        self.totals += torch.stack([f_score, squared.mean(2).sum(0), torch.ones_like(f_score)]).sum(1)

    def results(self) -> Results:
        f_score, chamfer, clouds = self.totals.tolist()
        return {"f_score": f_score / clouds, "chamfer_distance": chamfer / clouds, "samples": int(clouds)}


class SceneIoU(Metric):
    """Each class's IoU over all labelled points of the split, including those that grid sampling left out.

    With `miou_over="present"` in `data`, as for users' folders, `miou` averages only the classes that the split has.
    """

    scores = ("miou", "accuracy")
    PICTURED_SCENES, PICTURED_POINTS = 4, 30_000

    def __init__(self, data: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(data, device)
        self.present_only = data.get("miou_over") == "present"
        self.ignore_index, self.up = data.get("ignore_index", -1), data.get("up", "z")
        self.totals = torch.zeros(len(self.names) ** 2 + 1, dtype=torch.int64, device=device)  # confusion, scenes

    def update(self, batch: Batch, output: Output) -> None:
        predicted, truth = output["seg_logits"].argmax(1), batch["segment"]
        if "inverse" in batch:
            predicted, truth = predicted[batch["inverse"]], batch["origin_segment"]
        self.add(truth, predicted, len(batch["offset"]))

    def add(self, truth: torch.Tensor, predicted: torch.Tensor, scenes: int) -> None:
        truth = truth.masked_fill(truth == self.ignore_index, -1)
        self.totals[:-1] += count_pairs(truth, predicted, (len(self.names),) * 2).flatten()
        self.totals[-1] += scenes

    def results(self) -> Results:
        confusion = self.totals[:-1].view(len(self.names), -1).cpu()
        hits, labelled, predicted = (
            each.tolist() for each in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
        )
        results = scene_results(self.names, hits, labelled, predicted, int(self.totals[-1]))
        if self.present_only:
            results["miou"] = results["miou_of_present_classes"]
        return {**results, "confusion_matrix": confusion.tolist()}

    def illustrate(self, results: Results, predict: Any, dataset: Any, folder: Path, title: str) -> list[Path]:
        """Scenes from evenly spaced places in the split: none is picked for its score."""
        from ..viz.scores import LabelledCloud, draw_confusion, draw_labels

        clouds = []
        for index in range(0, len(dataset), -(-len(dataset) // self.PICTURED_SCENES)):
            batch, output = predict(dataset[index])
            rows = ((batch["segment"] >= 0) & (batch["segment"] != self.ignore_index)).nonzero()[:, 0]
            rows = rows[:: 1 + len(rows) // self.PICTURED_POINTS]
            coord = batch["coord"].roll(1 - "xyz".index(self.up or "z"), 1)  # y up
            arrays = [x[rows].cpu().numpy() for x in (coord, batch["segment"], output["seg_logits"].argmax(1))]
            if len(rows):
                clouds.append(LabelledCloud(batch.get("name", [f"scene {index + 1}"])[0], *arrays))
        pictures = [draw_labels(clouds, folder / "predictions.png", title, self.names)] if clouds else []
        return [*pictures, draw_confusion(results["confusion_matrix"], self.names, folder / "confusion.png", title)]


def scene_results(names: list[str], hits: list[int], labelled: list[int], predicted: list[int], scenes: int) -> Results:
    """From each class's counts of points. As in Pointcept, `miou` counts a class that the split lacks as 0."""
    if not sum(labelled):
        raise InputError("No point of the split has a label, so there is nothing to score.")
    rows: list[dict[str, Any]] = [
        {"name": name, "points": true, "iou": hit / (true + said - hit) if true else None}
        for name, hit, true, said in zip(names, hits, labelled, predicted, strict=True)
    ]
    return {
        "miou": sum(row["iou"] or 0.0 for row in rows) / len(rows),
        "miou_of_present_classes": class_mean(rows, "iou"),
        "accuracy": sum(hits) / sum(labelled),
        "samples": scenes,
        "points": sum(labelled),
        "per_class": rows,
    }


METRICS: dict[str, type[Metric]] = {
    "accuracy": Accuracy,
    "part_iou": PartIoU,
    "point_iou": SceneIoU,
    "reconstruction": Reconstruction,
}
