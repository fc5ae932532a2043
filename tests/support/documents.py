"""Generate image and PDF files for document tests."""

import io

import numpy as np
import PIL.Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfgen.canvas import Canvas

from tests.support.fakes import make_image

pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))


def make_photo(colour="red"):
    """Return an image that is above the minimum size for document images."""
    return make_image(colour, (96, 64))


def make_scanned_page():
    buffer = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (120, 90), np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def make_pdf(*pages, password=None):
    """Return a PDF. Each page is a list of lines, `(line, font size)` pairs and images.

    An image that is the only item fills its page.
    """
    buffer = io.BytesIO()
    canvas = Canvas(buffer, pagesize=(600, 800), encrypt=password, invariant=True)
    for page in pages:
        top = 760
        for item in page:
            if isinstance(item, bytes):
                top -= 110
                bounds = (0, 0, 600, 800) if len(page) == 1 else (50, top, 150, 100)
                canvas.drawImage(ImageReader(io.BytesIO(item)), *bounds)
                continue
            line, font_size = (item, 10) if isinstance(item, str) else item
            top -= 1.2 * font_size
            canvas.setFont("STSong-Light" if max(line, default="") > "\u2e80" else "Helvetica", font_size)
            canvas.drawString(50, top, line)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()
