import io
import random
import subprocess
import sys
import warnings

import PIL.Image
import pytest

from tests.support.fakes import make_image
from treeshot import images
from treeshot.errors import BadInput
from treeshot.images import normalise


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
        ("LA", "PNG"),
        ("1", "PNG"),
        ("RGB", "BMP"),
    ],
)
def test_normalise_any_mode_returns_rgb_with_matching_mime_type(mode, format):
    image = normalise(encode_image(PIL.Image.new("RGB", (20, 10), "white").convert(mode), format))
    assert (image.open_pixels().mode, image.size) == ("RGB", (20, 10))
    assert image.open_pixels().get_format_mimetype() == image.mime
    assert min(image.open_pixels().getpixel((5, 5))) > 250


def test_normalise_rotated_photo_is_upright_without_metadata():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    exif[0x010F] = "camera maker"
    image = normalise(encode_image(PIL.Image.new("RGB", (40, 20)), "JPEG", exif=exif, comment="private note"))
    assert image.size == (20, 40)
    assert b"camera maker" not in image.data
    assert b"private note" not in image.data


def test_normalise_transparent_image_is_composited_on_white():
    source = PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    source.putpixel((0, 0), (0, 0, 0, 255))
    pixels = normalise(encode_image(source, "PNG")).open_pixels()
    assert (pixels.getpixel((0, 0)), pixels.getpixel((3, 3))) == ((0, 0, 0), (255, 255, 255))


def test_normalise_16_bit_greyscale_keeps_luminance():
    grey = PIL.Image.new("I;16", (4, 4), 128 * 257)
    assert normalise(encode_image(grey, "PNG")).open_pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("size", "expected_size"),
    [
        ((4000, 3000), (1000, 750)),
        ((1536, 2048), (768, 1024)),
        ((1600, 1200), (1024, 768)),
        ((5000, 2), (1024, 1)),
    ],
)
def test_normalise_large_photo_is_downscaled_to_limit(size, expected_size):
    image = normalise(make_image(size=size, format="JPEG"))
    assert image.size == image.open_pixels().size == expected_size


def test_normalise_small_plain_photo_keeps_bytes():
    assert normalise(make_image(format="JPEG")).data == make_image(format="JPEG")


def test_normalise_invalid_bytes_are_rejected_with_cause(monkeypatch):
    with pytest.raises(BadInput, match="not an image"):
        normalise(b"%PDF-1.4")
    with pytest.raises(BadInput, match="damaged"):
        normalise(encode_image(PIL.Image.effect_noise((200, 200), 50), "PNG")[:2000])
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(BadInput, match="more than 1,000 pixels"):
        normalise(make_image(size=(40, 40)))


def test_normalise_large_transparent_image_is_composited_in_tiles(monkeypatch):
    source = PIL.Image.new("P", (5000, 4100))
    source.putpalette([0, 0, 0, 255, 0, 0])
    source.paste(1, (2500, 0, 5000, 4100))
    data = encode_image(source, "PNG", transparency=0)
    composited_sizes = []
    composite = PIL.Image.alpha_composite

    def record_size(background, foreground):
        composited_sizes.append(foreground.size)
        return composite(background, foreground)

    monkeypatch.setattr(PIL.Image, "alpha_composite", record_size)
    pixels = normalise(data).open_pixels()
    assert max(map(max, composited_sizes)) == 1024
    assert pixels.size == (1024, 840)
    assert pixels.crop((0, 0, 510, 840)).getcolors() == [(510 * 840, (255, 255, 255))]
    assert pixels.crop((514, 0, 1024, 840)).getcolors() == [(510 * 840, (255, 0, 0))]


def test_normalise_memory_callback_raises_before_pixels_are_decoded():
    def reject_allocation(estimated_bytes):
        raise MemoryError(estimated_bytes)

    truncated = encode_image(PIL.Image.effect_noise((200, 200), 50), "PNG")[:2000]
    with pytest.raises(MemoryError, match=str(8 * 200 * 200)):
        normalise(truncated, require_memory=reject_allocation)


def test_images_import_leaves_pillow_pixel_limit_unchanged():
    script = """import PIL.Image
limit = PIL.Image.MAX_IMAGE_PIXELS
import treeshot.images
assert PIL.Image.MAX_IMAGE_PIXELS == limit"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_normalise_image_above_pillow_pixel_limit_decodes_without_warning(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 1_100_000)
    with warnings.catch_warnings(action="error"):
        assert normalise(make_image(size=(2000, 2000))).size == (1024, 1024)


def test_normalise_padded_file_drops_padding_and_unpadded_file_keeps_its_bytes():
    noise = encode_image(PIL.Image.frombytes("RGB", (1024, 1024), random.randbytes(3 * 1024**2)), "PNG")
    assert normalise(noise).data == noise
    assert len(normalise(noise + bytes(2**20)).data) <= images.MAX_NORMALISED_BYTES
    assert len(normalise(make_image() + bytes(2**20)).data) < 2**16
