"""Trains detector.py on generated streets, in about two minutes on one core, and writes its weights."""

import numpy as np
import torch
from detector import WEIGHTS, Detector
from sweeps import generate_scene
from torch.nn import functional

STEPS, SCENES = 900, 150


def example(model, seed):
    """A sweep, and for each cell how near it is to a car that the sensor sees, and that car's box from there."""
    points, cars = map(torch.from_numpy, generate_scene(seed, np.random.default_rng(seed).uniform(-0.4, 0.4)))
    raised = points[points[:, 2] > -1.5, :2]
    cars = cars[(torch.cdist(cars[:, :2], raised) < 2.3).sum(1) > 10]
    distances, nearest = torch.cdist(model.centres, cars[:, :2]).min(1)
    return points, (-(distances**2) / 2).exp(), torch.cat([cars[nearest, :2] - model.centres, cars[nearest, 4:]], 1)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # spconv's CPU kernels are wrong on more
    torch.cuda.current_stream = lambda: type("Stream", (), {"cuda_stream": 0})  # and its backward pass asks for one
    model = Detector()
    model.head[-1].bias.data[0] = -4
    examples = [example(model, seed) for seed in range(100, 100 + SCENES)]
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        model.train(step < STEPS // 6)  # the statistics of one frame would hide the angle that all its cars share
        points, nearness, boxes = examples[step % SCENES]
        cells = model.cells(points)
        found = functional.binary_cross_entropy_with_logits(cells[:, 0], nearness, reduction="sum")
        placed = ((cells[:, 1:] - boxes).abs() @ torch.tensor([1.0, 1, 4])) @ nearness
        optimiser.zero_grad()
        ((found + placed) / nearness.sum()).backward()
        optimiser.step()
        schedule.step()
    np.savez_compressed(WEIGHTS, **{name: each.half().numpy() for name, each in model.state_dict().items()})


if __name__ == "__main__":
    main()
