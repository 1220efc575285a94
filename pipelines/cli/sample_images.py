"""Draws the demo's images: shapes on noisy skies, about the size of web photos."""

import pathlib

import numpy as np
from PIL import Image, ImageDraw

# This maps each class to the number of sides of its shape.
_SHAPES = {"circle": 64, "hexagon": 6, "square": 4, "triangle": 3}


def draw_folder(root: pathlib.Path, per_class: dict[str, int]) -> None:
    """Writes `<split>/<class>/<number>.jpg`. The files are the same every time."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 24, (520, 520, 3), dtype=np.uint8)
    for split, count in per_class.items():
        for shape, sides in _SHAPES.items():
            folder = root / split / shape
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                _draw(random, sides, noise).save(folder / f"{number:03}.jpg", quality=90)


def _draw(random: np.random.Generator, sides: int, noise: np.ndarray) -> Image.Image:
    width, height = random.integers(320, 520, 2).tolist()
    sky = Image.fromarray(random.integers(0, 130, (3, 3, 3), dtype=np.uint8))
    image = sky.resize((width, height), Image.Resampling.BILINEAR)
    x, y, radius = (random.uniform(0.4, 0.6, 3) * (width, height, min(width, height) / 2)).tolist()
    colour = tuple(random.integers(150, 230, 3).tolist())
    ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, random.uniform(0, 360), colour)
    return Image.fromarray(np.asarray(image) + noise[:height, :width])
