"""Limit what the requests that are being augmented hold at once, so that large ones cannot exclude small ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from treeshot.errors import TreeshotError
from treeshot.images import MAX_NORMALISED_BYTES, Image

MAX_IMAGE_BYTES = 64 * 2**20
"""The total size of normalised images past which a request is admitted only with one image's worth of data."""


class AdmissionController:
    def __init__(self, max_requests: int) -> None:
        self.max_requests = max_requests
        self.request_count = 0
        self.multi_image_request_count = 0
        self.image_bytes = 0

    @contextmanager
    def open_ticket(self) -> Iterator[AdmissionTicket]:
        ticket = AdmissionTicket(self)
        try:
            yield ticket
        finally:
            self.request_count -= ticket.has_slot
            self.multi_image_request_count -= ticket.is_multi_image
            self.image_bytes -= ticket.image_bytes


class AdmissionTicket:
    """What one request holds."""

    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission
        self.has_slot = False
        self.is_multi_image = False
        self.image_bytes = 0

    def reserve_image_bytes(self, image: Image) -> None:
        size = len(image.data)
        if self.image_bytes + size > MAX_NORMALISED_BYTES and (
            self._admission.image_bytes + size > MAX_IMAGE_BYTES
        ):
            raise TreeshotError(f"more than {MAX_IMAGE_BYTES >> 20} MB of images are being processed")
        self.image_bytes += size
        self._admission.image_bytes += size

    def acquire_slot(self, image_count: int) -> None:
        """Call it after decoding, so that requests that wait to decode large images hold no slots.

        Requests with several images, which wait longer for the encoder, may hold half of the slots.
        """
        admission = self._admission
        is_multi_image = image_count > 1
        if admission.request_count >= admission.max_requests or (
            is_multi_image and admission.multi_image_request_count >= math.ceil(admission.max_requests / 2)
        ):
            raise TreeshotError("too many requests are being augmented")
        self.has_slot = True
        self.is_multi_image = is_multi_image
        admission.request_count += 1
        admission.multi_image_request_count += is_multi_image
