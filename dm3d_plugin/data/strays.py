"""Finds the isolated far points of an object. The steps have fixed shapes, so that an exported graph holds them too."""

import torch
import torch.nn.functional as F
from torch import Tensor

PROBES = 1024  # evenly spaced rows, which give the centre and the core's radius
CORE = 0.95  # the fraction of the points that are never strays
GAP, GROWTHS = 1.5, 8  # The object reaches on from its core, until no point is within GAP times the radius so far.
SPARSE = 30  # Few points lie far apart by chance, so the gap widens by this over their number.
OUTERMOST, FAR, ALONE = 256, 2.5, 0.6  # Past FAR core radii, a point also needs a neighbour within ALONE of them.


def find_strays(coord: Tensor) -> Tensor:
    """[N] bool, for finite `coord` [N, 3]. A thin part, such as a lamp's cord, is kept however far it reaches."""
    coord, size = coord.double(), coord.shape[0]
    probes = torch.arange(PROBES) * size // PROBES
    coord = coord - coord[probes].sort(0).values[PROBES // 2]
    radius = (coord * coord).sum(1).sqrt()
    core = radius[probes].sort().values[int(CORE * PROBES)]

    outer_radius, outer = F.pad(radius, (0, OUTERMOST), value=-1.0).topk(OUTERMOST)
    points = F.pad(coord, (0, 0, 0, OUTERMOST))[outer]
    apart = points[:, None] - points
    neighbours = ((apart * apart).sum(2) < (ALONE * core) ** 2).long().sum(1) - 1
    is_alone = (outer_radius > FAR * core) & (neighbours < 1)
    radius = F.pad(radius, (0, OUTERMOST)).scatter(0, outer, torch.where(is_alone, torch.inf, outer_radius))[:size]

    reach, gap = core, GAP + SPARSE / torch.full((), size, dtype=torch.float64)
    for _ in range(GROWTHS):
        reach = torch.where(radius <= gap * reach, radius, 0.0).max()
    return (radius > reach) & (core > 0)
