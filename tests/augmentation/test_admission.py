import pytest

from treeshot.augmentation import admission
from treeshot.errors import TreeshotError
from treeshot.images import MAX_NORMALISED_BYTES, Image


def test_admission_image_bytes_exhausted_admits_one_image_of_maximum_size():
    gate = admission.AdmissionController(max_requests=2)
    with gate.open_ticket() as first, gate.open_ticket() as second:
        first.reserve_image_bytes(Image("large", bytes(admission.MAX_IMAGE_BYTES), "image/png", (1, 1)))
        image = Image("noise", bytes(MAX_NORMALISED_BYTES), "image/png", (1, 1))
        second.reserve_image_bytes(image)
        with pytest.raises(TreeshotError, match="MB of images"):
            second.reserve_image_bytes(image)


def test_admission_large_requests_at_their_limits_small_request_is_admitted():
    controller = admission.AdmissionController(max_requests=2)
    large = Image("large", bytes(admission.MAX_IMAGE_BYTES), "image/png", (1, 1))
    with (
        controller.open_ticket() as first,
        controller.open_ticket() as second,
        controller.open_ticket() as small,
    ):
        first.reserve_image_bytes(large)
        first.acquire_slot(image_count=8)
        with pytest.raises(TreeshotError, match="MB of images"):
            second.reserve_image_bytes(large)
        with pytest.raises(TreeshotError, match="too many requests"):
            second.acquire_slot(image_count=8)
        small.reserve_image_bytes(Image("one", bytes(MAX_NORMALISED_BYTES), "image/png", (1, 1)))
        small.acquire_slot(image_count=1)
    assert (controller.request_count, controller.multi_image_request_count, controller.image_bytes) == (
        0,
        0,
        0,
    )
