import base64
import hashlib
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import pytest
from support.images import as_url, image_file, image_part, image_url, saved, text_part

from etude.data.images import MAX_IMAGE_BYTES, image_urls, read_image
from etude.errors import DataError

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


@pytest.mark.parametrize("format", FORMATS)
def test_the_type_is_the_files_own_whatever_the_url_says(format):
    data = image_file(format=format)
    image = read_image(as_url(data, "application/octet-stream"))
    assert (image.media_type, image.width, image.height) == (f"image/{format.lower()}", 24, 16)
    assert (image.data, image.digest) == (data, hashlib.sha256(data).hexdigest())
    assert {image} == {read_image(as_url(data))}
    assert (image.pixels().mode, image.pixels().size) == ("RGB", (24, 16))
    assert len(repr(image)) < 50


def test_threads_that_read_one_url_get_one_object():
    with ThreadPoolExecutor(8) as pool:
        images = list(pool.map(read_image, [image_url(1, (400, 400)) for _ in range(8)]))
    assert len({id(image) for image in images}) == 1


def test_base64_may_be_wrapped_in_lines():
    data = image_file(size=(400, 400))
    assert read_image("data:image/png;base64," + base64.encodebytes(data).decode()).data == data


def test_a_photograph_is_turned_upright():
    pixels = PIL.Image.new("RGB", (64, 32), "blue")
    pixels.paste("red", (0, 0, 32, 32))
    (exif := PIL.Image.Exif())[0x0112] = 6
    image = read_image(as_url(saved(pixels, "MPO", exif=exif, save_all=True, append_images=[pixels])))
    assert (image.media_type, image.width, image.height) == ("image/jpeg", 32, 64)
    assert image.pixels().getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("I;16", 257 * 100, {}, (100, 100, 100)),
        ("I;16", 30_000, {"transparency": 30_000}, (255, 255, 255)),
        ("I;16", 100, {"transparency": 0}, (0, 0, 0)),
        ("1", 1, {}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), {"format": "JPEG"}, (255, 0, 0)),
        (
            "RGB",
            "red",
            {"format": "GIF", "save_all": True, "append_images": [PIL.Image.new("RGB", (4, 4))]},
            (255, 0, 0),
        ),
    ],
)
def test_pixels_look_as_they_do_on_a_white_page(mode, colour, options, expected):
    image = read_image(as_url(saved(PIL.Image.new(mode, (4, 4), colour), **options)))
    assert image.pixels().getpixel((1, 1)) == expected


def _claiming(width, height):
    """A small PNG whose header claims this size, so that decoding it would fail in another way."""
    data = image_file()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "cat.png", "not inline.*data:image/png;base64,"),
        (lambda: "data:image/png;base64,b'AAAA'", "not valid Base64"),
        (lambda: "data:image/png;base64,é", "not valid Base64"),
        (lambda: as_url(b""), "not a PNG, JPEG, WebP or GIF"),
        (lambda: as_url(b"<svg/>", "image/svg+xml"), "not a PNG, JPEG, WebP or GIF"),
        (lambda: as_url(image_file(format="BMP")), "not a PNG, JPEG, WebP or GIF"),
        (lambda: as_url(bytes(MAX_IMAGE_BYTES)), "not a PNG, JPEG, WebP or GIF"),
        (lambda: as_url(bytes(MAX_IMAGE_BYTES + 1)), "20,971,521 bytes. The limit is 20 MiB"),
        (lambda: as_url(_claiming(8192, 4097)), "8,192 x 4,097 pixels. The limit is 33,554,432"),
        (lambda: as_url(_claiming(50_000, 50_000)), "too many pixels. The limit is 33,554,432"),
    ],
)
def test_what_is_no_usable_image_is_refused(make, message):
    with pytest.raises(DataError, match=message):
        read_image(make())


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_or_decodes(format):
    data, rng = image_file(size=(48, 48), format=format), random.Random(0)
    with pytest.raises(DataError, match="cut short"):
        read_image(as_url(data[: len(data) * 2 // 3]))
    for _ in range(50):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            image = read_image(as_url(damaged))
        except DataError:
            continue
        assert image.pixels().size == (image.width, image.height)


def test_urls_are_listed_in_order_with_repeats():
    messages = [
        {"role": "system", "content": "a"},
        {"role": "user", "content": [image_part("b"), text_part("c"), image_part("a")]},
        {"role": "tool", "content": [image_part("b")]},
    ]
    assert image_urls(messages) == ["b", "a", "b"]
