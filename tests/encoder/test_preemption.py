"""Encoder calls between the layers of another call, with the real image model."""

import numpy as np
import pytest

from tests.support.fakes import make_example
from treeshot.encoder import TransformerEncoder
from treeshot.encoder.preemption import on_layer_boundary
from treeshot.settings.storage import EncoderSettings


@pytest.mark.model
def test_encode_call_between_layers_changes_neither_embedding():
    encoder = TransformerEncoder(EncoderSettings())
    outer, inner = (make_example(colour, colour).problem for colour in ("red", "blue"))
    expected = [encoder.encode([problem])[0] for problem in (outer, inner)]
    encoder.clear_cache()
    boundaries = []

    def encode_at_third_layer():
        boundaries.append(encoder.encode([inner])[0] if len(boundaries) == 2 else None)

    with on_layer_boundary.set(encode_at_third_layer):
        [outer_embedding] = encoder.encode([outer])
    assert len(boundaries) == 12
    for actual, reference in zip((outer_embedding, boundaries[2]), expected, strict=True):
        np.testing.assert_allclose(actual.image.pooled, reference.image.pooled, atol=1e-5)
        np.testing.assert_allclose(actual.image.tokens, reference.image.tokens, atol=1e-5)
