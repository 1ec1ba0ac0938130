"""Small images for tests, as files' bytes and as `data:` URLs."""

import base64
import io
import random

import PIL.Image


def image_file(seed=0, size=(24, 16), format="PNG", **options):
    """Noise, so that no two seeds give the same image and none compresses to nothing."""
    pixels = PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))
    return saved(pixels, format, **options)


def saved(pixels, format="PNG", **options):
    pixels.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def as_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_url(seed=0, size=(24, 16)):
    return as_url(image_file(seed, size))


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}
