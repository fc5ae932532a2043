"""Generate normalised test images."""

from tests.support.fakes import make_image
from treeshot.images import normalise


def create_images(count, shade=0):
    return tuple(normalise(make_image((index, shade, 0))) for index in range(count))
