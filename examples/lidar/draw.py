"""Runs a bundle of detector.py on a street that it has not seen, and draws the points and the boxes from above.

python examples/lidar/draw.py BUNDLE PICTURE.svg
"""

import sys
from pathlib import Path

import numpy as np
from sweeps import generate_scene

from enginesmith import Engine


def outline(box, style):
    x, y, length, width, angle = box
    place = f"translate({x:.2f} {y:.2f}) rotate({np.degrees(angle):.1f}) translate({-length / 2:.2f} {-width / 2:.2f})"
    return f'<rect width="{length:.2f}" height="{width:.2f}" transform="{place}" {style}/>'


def picture(points, cars, boxes):
    """x points right and y up. The true cars are grey, and what the engine found is red."""
    dots = "".join(f"M{x:g} {y:g}h.1" for x, y in np.unique(points[:, :2].round(1), axis=0))
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 -26 64 52" style="background: white">',
            '<g transform="scale(1 -1)" fill="none" stroke-width="0.1">',
            *(outline(car, 'fill="gainsboro"') for car in cars),
            f'<path d="{dots}" stroke="steelblue"/>',
            *(outline(box, 'stroke="crimson"') for box in boxes),
            "</g></svg>",
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    points, cars = generate_scene(seed=11, turn=0.25)
    with Engine(sys.argv[1]) as engine:
        boxes = engine.run(points)["boxes"]
    Path(sys.argv[2]).write_text(picture(points, cars, boxes))
    near = sum(np.hypot(*(cars[:, :2] - box[:2]).T).min() < 1 for box in boxes)
    print(f"{len(points)} points, {len(boxes)} boxes, {near} of them within 1 m of a car")
