"""Plain PyTorch in place of the compiled and downloaded parts that some of Pointcept's pipelines call.

python -m tests.host.stand_ins ARGUMENTS...    our command, on a CPU, with these
"""

import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

REDUCTIONS = {"min": "amin", "max": "amax", "mean": "mean", "sum": "sum"}


def scatter(values, index, dim=0, reduce="sum"):
    rows = index.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    zeros = values.new_zeros(int(index.max()) + 1, *values.shape[1:])
    return zeros.scatter_reduce(0, rows, values, REDUCTIONS[reduce], include_self=False)


def knn_query(count, coord, offset, query, query_offset):
    found, starts, query_starts = [], [0, *offset.tolist()], [0, *query_offset.tolist()]
    for start, end, first, last in zip(starts, starts[1:], query_starts, query_starts[1:], strict=False):
        distance, index = torch.cdist(query[first:last], coord[start:end]).topk(count, largest=False)
        found.append((index.int() + start, distance))
    return tuple(torch.cat(each) for each in zip(*found, strict=True))


def voxel_grid(pos, size, batch, start=0):
    return torch.cat([batch[:, None], (pos / size).floor().long()], 1).unique(dim=0, return_inverse=True)[1]


def ballquery_batch_p(coord, batch, offset, radius, _):
    is_near = (torch.cdist(coord, coord) < radius) & (batch[:, None] == batch)
    counts = is_near.sum(1)
    return is_near.nonzero()[:, 1].int(), torch.stack([counts.cumsum(0) - counts, counts], 1).int()


def bfs_cluster(labels, index, runs, fewest):
    rows = torch.arange(len(labels)).repeat_interleave(runs[:, 1])
    edges = torch.stack([rows, index])[:, labels[rows] == labels[index]].numpy()
    graph = csr_matrix(([1] * edges.shape[1], edges), shape=(len(labels),) * 2)
    components = torch.as_tensor(connected_components(graph, directed=False)[1])
    members = [(components == each).nonzero()[:, 0] for each in (components.bincount() >= fewest).nonzero()[:, 0]]
    pairs = [[number, row] for number, rows in enumerate(members) for row in rows.tolist()]
    return torch.tensor(pairs).view(-1, 2).int(), torch.tensor([0, *map(len, members)]).cumsum(0).int()


def load_clip(*_, **__):
    model = torch.nn.Module()
    model.text_projection, model.logit_scale = torch.zeros(1, 8), torch.nn.Parameter(torch.zeros(()))
    model.encode_text = lambda names: torch.randn(len(names), 8)
    return model, None


CLIP = SimpleNamespace(load=load_clip, tokenize=list)
STAND_INS = {
    "torch_scatter": SimpleNamespace(scatter=scatter, segment_coo=scatter),
    "pointops": SimpleNamespace(knn_query=knn_query),
    "trunc_normal_": torch.nn.init.trunc_normal_,
    "voxel_grid": voxel_grid,
    "ballquery_batch_p": ballquery_batch_p,
    "bfs_cluster": bfs_cluster,
}
USERS = [
    "engines.test",
    "engines.hooks.evaluator",
    "models.sonata.sonata_v1m1_base",
    "models.point_group.point_group_v1m2_custom_criteria",
    "models.sgiformer.sgiformer_v1m1_base",
    "models.masked_scene_contrast.masked_scene_contrast_v1m1_base",
]


def install(patch):
    """`patch` is a MonkeyPatch."""
    for module in (import_module(f"pointcept.{name}") for name in USERS):
        for name in STAND_INS.keys() & vars(module).keys():
            patch.setattr(module, name, STAND_INS[name])


if __name__ == "__main__":
    main = import_module("tests.host.cpu_patch").main
    install(pytest.MonkeyPatch())
    sys.exit(main(["dm3d", *sys.argv[1:]]))
