"""Scanning a request body without parsing it."""

import json

import pytest

from treeshot.isolation.payload import Payload
from treeshot.proxy.protocol import body_parsing


@pytest.mark.parametrize("window_bytes", range(1, 9))
def test_scan_model_field_nested_and_escaped_text_finds_top_level_member(monkeypatch, window_bytes):
    monkeypatch.setattr(body_parsing, "_SCAN_WINDOW_BYTES", window_bytes)
    other_members = {"a": [{"model": "nested"}], 'b"model': '\\"}{{"model": "text"\\', "c": "model"}
    data = json.dumps(other_members | {"model": 'm"é'}).encode()
    outline = body_parsing.scan_model_field(Payload.from_bytes(data), "messages")
    assert outline.model == json.loads(data[outline.model_span.start : outline.model_span.stop]) == 'm"é'
    without_model = Payload.from_bytes(json.dumps(other_members).encode())
    assert body_parsing.scan_model_field(without_model, "messages").model_span is None
