"""Let urgent work use the encoder between two layers of another call's forward pass, on the same thread."""

from collections.abc import Callable
from contextvars import ContextVar

on_layer_boundary: ContextVar[Callable[[], None] | None] = ContextVar("on_layer_boundary", default=None)
"""If set, the image model calls it before each layer. It may call the encoder."""

is_preempting = ContextVar("is_preempting", default=False)
"""True during such a call, when this thread already holds the encoder's lock."""


def run_layer_callback(*_: object) -> None:
    if (callback := on_layer_boundary.get()) and not is_preempting.get():
        with is_preempting.set(True):
            callback()
