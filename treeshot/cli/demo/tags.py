"""Generate parcel tags whose shape determines their depot, a mapping that no model can know in advance."""

import io
import math
import random

import PIL.Image
import PIL.ImageDraw

from treeshot.images import normalise
from treeshot.types import Example, Problem

QUESTION = "Which depot does a parcel with this tag go to?"
DEPOTS = ("Alder", "Birch", "Hazel", "Rowan")

# Each vertex's distance from the centre, in angular order.
_SHAPES = {"triangle": [1.1] * 3, "star": [1.1, 0.45] * 5, "square": [1.1] * 4, "disc": [0.85] * 48}
_COLOURS = ("crimson", "royalblue", "seagreen", "darkorange", "purple")
_SIDE_PIXELS = 320


def generate_tags(seed: int, example_count: int, query_count: int) -> tuple[list[Example], list[Example]]:
    """Return `(solved_examples, queries)`. `seed` also determines the mapping from shape to depot."""
    rng = random.Random(seed)
    shape_depots = list(zip(_SHAPES, rng.sample(DEPOTS, len(DEPOTS)), strict=True))
    tags = []
    for index in range(example_count + query_count):
        shape, depot = shape_depots[index % len(shape_depots)]
        colour = _COLOURS[index % len(_COLOURS)]
        problem = Problem(
            QUESTION, (normalise(_render_tag(rng, shape, colour)),), tuple(rng.sample(DEPOTS, len(DEPOTS)))
        )
        tags.append(Example(f"{colour}-{shape}-{index}", problem, (depot,)))
    return tags[:example_count], tags[example_count:]


def _render_tag(rng: random.Random, shape: str, colour: str) -> bytes:
    image = PIL.Image.new("RGB", (_SIDE_PIXELS, _SIDE_PIXELS), tuple(rng.randint(225, 255) for _ in "rgb"))
    x, y, radius = (_SIDE_PIXELS * rng.uniform(*span) for span in ((0.42, 0.58), (0.42, 0.58), (0.22, 0.34)))
    distances = _SHAPES[shape]
    angle_step = math.tau / len(distances)
    rotation = angle_step / 2 * (len(distances) == 4) + rng.uniform(-0.2, 0.2)
    vertices = [
        (
            x + radius * distance * math.sin(rotation + index * angle_step),
            y - radius * distance * math.cos(rotation + index * angle_step),
        )
        for index, distance in enumerate(distances)
    ]
    PIL.ImageDraw.Draw(image).polygon(vertices, fill=colour, outline="black", width=3)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
