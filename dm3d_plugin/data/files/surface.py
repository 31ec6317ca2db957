"""The points that a model should see."""

import dataclasses

import numpy as np

from dm3d_plugin.data.files.cloud import Cloud


def model_points(cloud: Cloud, mesh_samples: int = 10_000, seed: int = 0) -> Cloud:
    """A cloud's finite points in order, or `mesh_samples` points spread by area over a mesh.

    Samples blend the colours and normals of their triangle's corners, and take their fields, such as a label, from the
    corner that weighs most. Where the mesh has no normals, they get their triangle's. A mesh with no area is a cloud.
    """
    cloud = cloud.without_palette()
    if cloud.faces is None:
        return _finite_points(cloud)
    face_normal, area = _measure(cloud.coord, cloud.faces)
    if not area.any():
        return _finite_points(cloud)

    random = np.random.default_rng(seed)
    chosen = random.choice(len(area), mesh_samples, p=area / area.sum())
    weights = random.dirichlet(np.ones(3), mesh_samples)  # [S, 3], uniform over a triangle
    corners = cloud.faces[chosen]  # [S, 3]

    def blend(values: np.ndarray) -> np.ndarray:
        return np.einsum("sk,skc->sc", weights, values[corners])

    normal = face_normal[chosen]
    if cloud.normal is not None:
        blended = blend(cloud.normal)
        normal = np.where(np.linalg.norm(blended, axis=1, keepdims=True) > 1e-6, blended, normal)
    return dataclasses.replace(
        cloud.take(corners[np.arange(mesh_samples), weights.argmax(axis=1)]),
        coord=blend(cloud.coord),
        color=None if cloud.color is None else np.rint(blend(cloud.color)).astype(np.uint8),
        normal=(normal / np.linalg.norm(normal, axis=1, keepdims=True)).astype(np.float32),
    )


def surface_area(cloud: Cloud) -> float:
    return 0.0 if cloud.faces is None else float(_measure(cloud.coord, cloud.faces)[1].sum())


def _measure(coord: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each triangle's normal, of any length, and its area, which is 0 if a corner has no position."""
    a, b, c = (coord[corner] for corner in faces.T)
    with np.errstate(invalid="ignore"):
        normal = np.cross(b - a, c - a)
    return normal, np.nan_to_num(np.linalg.norm(normal, axis=1), posinf=0) / 2


def _finite_points(cloud: Cloud) -> Cloud:
    finite = cloud.finite
    return dataclasses.replace(cloud, faces=None) if finite.all() else cloud.take(finite)
