"""Lidar-like frames: a spinning sensor's beams, cast at a street with walls and parked cars."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

GRID = (41, 1600, 1408)
"""In voxels, as z, y, x."""
VOXEL_METRES = (0.1, 0.05, 0.05)
CORNER_METRES = (-3.0, -40.0, 0.0)
SENSOR_HEIGHT = 1.7
CAR = (4.2, 1.8)
"""Length and width in metres."""

Floats = NDArray[np.float32]


def generate_sweep(seed: int) -> Floats:
    """Points as x, y, z and reflectance, with the sensor at the origin and x ahead."""
    return generate_scene(seed)[0]


def generate_scene(seed: int, turn: float = 0) -> tuple[Floats, Floats]:
    """A sweep, and its cars as x, y, length, width and angle. The street is turned by `turn` radians."""
    rng = np.random.default_rng(seed)
    pitch, yaw = np.meshgrid(np.radians(np.linspace(-18, 2, 64)), np.radians(np.linspace(-50, 50, 640)))
    beams = np.stack([np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch)], -1).reshape(-1, 3)
    boxes = [((-1, -90, -9), (90, 90, -SENSOR_HEIGHT))]
    for side in (-1, 1):
        for x in range(4, 70, 11):
            near, far = sorted(side * (rng.uniform(8, 16) + np.array([0, 8])))
            boxes.append(((x, near, -9), (x + rng.uniform(6, 11), far, rng.uniform(1, 6))))
    corners = rng.uniform((12, -7), (60, 7), (10, 2))
    for x, y in corners:
        boxes.append(((x, y, -9), (x + CAR[0], y + CAR[1], rng.uniform(-0.3, 0.2))))
    with np.errstate(divide="ignore"):
        crossings = np.array(boxes)[:, :, None] / beams
    enters, leaves = crossings.min(1).max(2), crossings.max(1).min(2)
    distance = np.where((enters > 0) & (enters < leaves), enters, np.inf).min(0)
    returned = np.isfinite(distance)
    xyz = beams[returned] * (distance + rng.normal(0, 0.02, len(beams)))[returned, None]
    rotation = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
    points = np.column_stack([xyz[:, :2] @ rotation, xyz[:, 2], rng.random(len(xyz))])
    cars = np.column_stack([(corners + np.divide(CAR, 2)) @ rotation, np.tile([*CAR, turn], (len(corners), 1))])
    return points.astype(np.float32), cars.astype(np.float32)


def voxelize(points: Floats, voxels: int, seed: int = 0) -> tuple[Floats, NDArray[np.int32]]:
    """Features and coordinates (batch, z, y, x) of at most `voxels` voxels, chosen at random: one point for each."""
    cells = np.floor((points[:, 2::-1] - CORNER_METRES) / VOXEL_METRES).astype(np.int32)
    inside = ((cells >= 0) & (cells < GRID)).all(1)
    cells, first = np.unique(cells[inside], axis=0, return_index=True)
    chosen = np.random.default_rng(seed).permutation(len(cells))[:voxels]
    return points[inside][first[chosen]], np.pad(cells[chosen], ((0, 0), (1, 0)))
