"""A workflow's picture in the template browser: its name over blocks at falling levels of noise."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_SIDE, _BLOCK = 400, 72


def draw_thumbnail(name: str, path: Path) -> None:
    dice, picture = random.Random(name), Image.new("RGB", (_SIDE, _SIDE), "#1d2329")
    colour = f"hsl({dice.randrange(360)}, 75%, 60%)"
    for index in range(5):
        frame = Image.new("RGB", (_BLOCK, _BLOCK), "#0e1114")
        ImageDraw.Draw(frame).ellipse((4 + 8 * index, 20, 36 + 8 * index, 52), colour)
        noise = Image.frombytes("RGB", (18, 18), dice.randbytes(18 * 18 * 3)).resize(
            frame.size, Image.Resampling.NEAREST
        )
        picture.paste(Image.blend(frame, noise, index / 4.5), (12 + (_BLOCK + 4) * index, 230))
    title = name.replace("wan2", "Wan 2.").replace("_", "\n", 1).replace("_", " ")
    font = ImageFont.load_default(40)
    ImageDraw.Draw(picture).multiline_text((_SIDE / 2, 130), title, "white", font, "mm", spacing=10, align="center")
    picture.save(path, quality=80)
