"""Draws the README's picture: `python docs/draw_example.py RUN`, for a run on VG150's classes."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import sgg_jax

WIDTH, HEIGHT, SCALE = 640, 420, 3
BROWN, DARK, SKIN = "#9c6238", "#4a2c17", "#e8b88f"
Stroke = tuple[str, int, list[int]]  # a colour, a width, and the x and y of each point

# From back to front.
OBJECTS: list[tuple[str, list[Stroke]]] = [
    ("tree", [("#7a5638", 20, [75, 345, 75, 190]),
              ("#4f9a52", 84, [58, 185, 95, 180, 76, 125, 58, 185])]),
    ("tail", [(DARK, 15, [232, 246, 208, 262, 200, 322])]),
    ("horse", [(BROWN, 16, [255, 275, 242, 335, 246, 388]),
               (BROWN, 16, [280, 285, 278, 335, 288, 388]),
               (BROWN, 16, [385, 285, 384, 388]), (BROWN, 16, [405, 275, 428, 325, 416, 368]),
               (BROWN, 76, [272, 262, 388, 262]), (BROWN, 44, [400, 250, 446, 180]),
               (BROWN, 32, [450, 172, 494, 208]), (BROWN, 9, [446, 165, 446, 143]),
               (DARK, 11, [435, 158, 408, 192, 388, 226]), ("black", 6, [462, 175, 463, 175])]),
    ("man", [("#2f4b7c", 22, [326, 218, 356, 250, 344, 300]),
             ("#d6453d", 38, [324, 205, 326, 152]), ("#d6453d", 14, [332, 152, 352, 188, 378, 190]),
             (SKIN, 13, [384, 190, 385, 190]), (SKIN, 38, [329, 112, 329, 113]),
             ("black", 4, [339, 111, 340, 111])]),
    ("hat", [("#f0d078", 7, [299, 98, 359, 98]), ("#f0d078", 20, [321, 87, 337, 87])]),
]  # fmt: skip


def paint(pen: ImageDraw.ImageDraw, strokes: list[Stroke]) -> list[float]:
    """Returns the box around the strokes."""
    corners = []
    for colour, width, flat in strokes:
        points = np.reshape(flat, (-1, 2))
        pen.line((SCALE * points).ravel().tolist(), colour, SCALE * width)
        for dot in np.hstack([points - width / 2, points + width / 2]):
            pen.ellipse((SCALE * dot).tolist(), colour)
            corners += [dot[:2], dot[2:]]
    return [*np.min(corners, axis=0), *np.max(corners, axis=0)]


def main(workdir: str) -> None:
    image = Image.new("RGB", (SCALE * WIDTH, SCALE * HEIGHT), "#dceefb")
    pen = ImageDraw.Draw(image)
    pen.rectangle([0, SCALE * 330, *image.size], "#b5d98f")
    boxes = [paint(pen, strokes) for _, strokes in OBJECTS]
    given = {"file": "scene.png", "boxes": boxes, "labels": [name for name, _ in OBJECTS]}
    with tempfile.TemporaryDirectory() as folder:
        photo = Path(folder, "scene.png")
        image.resize((WIDTH, HEIGHT), Image.Resampling.LANCZOS).save(photo)
        [graph] = sgg_jax.predict_photos(sgg_jax.load_run(workdir), photo, boxes=[given])
        sgg_jax.draw_graph(graph, 4).savefig(Path(__file__).with_name("example.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
