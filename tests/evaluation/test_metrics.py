import csv

import pytest
import torch
import torch.nn.functional as F

from dm3d_plugin.data.batch import to_device
from dm3d_plugin.evaluation.metrics import Accuracy, PartIoU
from dm3d_plugin.evaluation.report import write_tables

PARTS = dict(names=list("abcdef"), category_names=["A", "B", "C"], category_parts=[[0, 1], [2, 3, 4], [5]])


def part_batch(device):
    batch = {
        "coord": torch.zeros(10, 3),
        "offset": torch.tensor([4, 7, 10]),
        "cls_token": torch.tensor([0, 1, 1]),
        "segment": torch.tensor([0, 0, 1, 1, 2, 2, 3, 4, 4, -1]),
    }
    logits = F.one_hot(torch.tensor([0, 1, 1, 1, 2, 2, 2, 4, 4, 3]), 6).float()
    logits[:, 5] = 9  # another category's part
    return to_device(batch, device), {"seg_logits": logits.to(device)}


def test_part_iou_by_hand(device):
    metric = PartIoU(PARTS, device)
    metric.update(*part_batch(device))
    first, second, third = (1 / 2 + 2 / 3) / 2, (2 / 3 + 0 + 1) / 3, 1
    results = metric.results()
    assert results["instance_miou"] == pytest.approx((first + second + third) / 3)
    assert results["class_miou"] == pytest.approx((first + (second + third) / 2) / 2)
    assert results["per_class"][2] == {"name": "C", "samples": 0, "miou": None}


def test_accuracy_by_hand_and_its_tables(device, tmp_path):
    metric = Accuracy(dict(names=["=cat()", "dog", "absent"]), device)
    for truth, predicted in (([0, 0, 0], [0, 0, 2]), ([1, -1], [0, 1])):
        logits = F.one_hot(torch.tensor(predicted, device=device), 3)
        metric.update({"category": torch.tensor(truth, device=device)}, {"cls_logits": logits})
    results = metric.results()
    assert (results["accuracy"], results["mean_class_accuracy"]) == pytest.approx((2 / 4, (2 / 3 + 0) / 2))
    assert results["confusion_matrix"] == [[2, 0, 1], [1, 0, 0], [0, 0, 0]]
    write_tables(results, tmp_path)
    assert list(csv.reader((tmp_path / "confusion.csv").read_text().splitlines()))[1] == ["'=cat()", "2", "0", "1"]


def test_updates_read_nothing_back_from_the_device():
    meta = torch.device("meta")
    batch, output = part_batch(meta)
    parts, classes = PartIoU(PARTS, meta), Accuracy(PARTS, meta)
    parts.update(batch, output)
    classes.update({"category": batch["segment"]}, {"cls_logits": output["seg_logits"]})
    assert (parts.totals.shape, classes.totals.shape) == ((3, 2), (6, 6))
