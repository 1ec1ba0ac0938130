"""Draws pictures of coloured shapes, and writes a counting question for each.

python generate.py [FOLDER]
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SPLITS = {"train": 400, "val": 60, "test": 200}
COLOURS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f5fd6", "yellow": "#f2c218"}
COUNTS = range(5)
CELLS, CELL = 4, 128  # at most one shape in each cell, so that none overlap


def draw(colours: list[str], rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    canvas = ImageDraw.Draw(image)
    for colour, cell in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        radius = rng.randint(32, 52)
        centre = [CELL * index + rng.randint(radius + 6, CELL - radius - 6) for index in divmod(cell, CELLS)]
        sides = rng.choice([3, 4, 64])
        canvas.regular_polygon((*centre, radius), sides, fill=COLOURS[colour])
    return image


def write_split(folder: Path, split: str, size: int) -> None:
    """Every answer is as common as every other, so a model that ignores the picture scores 20%."""
    rng, lines = random.Random(split), []
    for number in range(size):
        count = COUNTS[number % len(COUNTS)]
        asked, *others = rng.sample(list(COLOURS), len(COLOURS))
        name = f"images/{split}-{number:03}.png"
        draw([asked] * count + rng.choices(others, k=rng.randint(2, 5)), rng).save(folder / name)
        task = {"image": name, "question": f"How many shapes are {asked}?", "count": count}
        lines.append(json.dumps(task) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("data")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, size in SPLITS.items():
        write_split(folder, split, size)
    print(f"Wrote {sum(SPLITS.values())} pictures and their tasks to {folder}.")
