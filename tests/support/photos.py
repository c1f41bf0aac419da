"""Small folders of labelled images."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from sklearn.datasets import load_sample_image

TINY = "net Tiny(classes = 9) = 3×8×8 → CNN(8, 3) → GAP → Linear(classes)"


def photos(folder, classes=("red", "green", "blue"), count=10, seed=0):
    """Each class is a noisy colour."""
    random = np.random.default_rng(seed)
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(ImageColor.getrgb(name), 20, (24, 32, 3)).clip(
                0, 255
            )
            Image.fromarray(pixels.astype(np.uint8)).save(
                Path(folder, name, f"{number}.png")
            )
    return folder


def crops(folder, count=15, seed=0):
    """Each class is pieces of a real photograph."""
    random = np.random.default_rng(seed)
    for name in ("china", "flower"):
        Path(folder, name).mkdir(parents=True)
        whole = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for number, (x, y) in enumerate(random.integers(200, size=(count, 2)).tolist()):
            whole.crop((x, y, x + 224, y + 224)).save(
                Path(folder, name, f"{number}.jpg")
            )
    return folder
