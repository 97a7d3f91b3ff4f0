"""Seeded pictures, as files and as parts of a message."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw, ImageFont


def shapes(width: int, height: int, seed: int = 0) -> Image.Image:
    """Coloured ellipses, so that no two patches are alike."""
    seeded = random.Random(seed)
    picture = Image.new("RGB", (width, height), "white")
    for _ in range(60):
        x, y = seeded.randrange(width), seeded.randrange(height)
        box = (x - width // 9, y - height // 7, x + width // 11, y + height // 8)
        ImageDraw.Draw(picture).ellipse(box, fill=tuple(seeded.randbytes(3)))
    return picture


def sign(text: str, width: int, height: int, paper: str = "white", ink: str = "black") -> Image.Image:
    picture = Image.new("RGB", (width, height), paper)
    font = ImageFont.load_default(min(height // 2, width // len(text)))
    ImageDraw.Draw(picture).text((width // 2, height // 2), text, ink, font, "mm")
    return picture


def saved(picture: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def encoded(picture: Image.Image | bytes) -> str:
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def url(picture: Image.Image | bytes) -> str:
    """It says PNG whatever the file is, as many clients do."""
    return f"data:image/png;base64,{encoded(picture)}"


def user(*parts: str | Image.Image | bytes) -> dict[str, Any]:
    """A message for chat completions."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}
