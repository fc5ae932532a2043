"""Build the response headers that describe an augmentation."""

import json
import string
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import lru_cache
from urllib.parse import quote

from treeshot.augmentation.augmented_request import Augmentation
from treeshot.evidence import Evidence, list_references

_UNESCAPED_CHARACTERS = string.punctuation.replace("%", "")
# Header values in total. With the header names and the target's own headers, this fits nginx's default 4 kB buffer.
_TOTAL_BYTES = 3300
_CITATIONS_BYTES = 1800
_FALLBACK_BYTES = 800
_TIMING_BYTES = 500


def build_response_headers(augmentation: Augmentation) -> dict[str, str]:
    selection = augmentation.selection
    trace = augmentation.trace
    ids = (_percent_encode(hit.example.id, _UNESCAPED_CHARACTERS.replace(",", "")) for hit in selection.hits)
    timings = (
        f"{_escape_stage_name(stage)};dur={seconds * 1000:.1f}" for stage, seconds in trace.seconds.items()
    )
    headers = {
        "x-treeshot-rerank": selection.rerank,
        "x-treeshot-added-tokens": str(augmentation.added_tokens),
        "server-timing": ", ".join(_truncate_items(timings, _TIMING_BYTES)),
    }
    if trace.fallbacks:
        headers["x-treeshot-fallback"] = _format_fallbacks(trace.messages)
    remaining = _TOTAL_BYTES - sum(map(len, headers.values()))
    listed_ids = _truncate_items(ids, remaining // 2 if selection.evidence else remaining)
    headers["x-treeshot-examples"] = ",".join(listed_ids)
    if omitted := len(selection.hits) - len(listed_ids):
        headers["x-treeshot-examples-omitted"] = str(omitted)
    if selection.evidence:
        remaining -= len(headers["x-treeshot-examples"])
        headers |= _build_citation_headers(selection.evidence, min(remaining, _CITATIONS_BYTES))
    return headers


def _truncate_items(items: Iterable[str], max_bytes: int) -> list[str]:
    """Return the leading `items` that fit in `max_bytes`, with two bytes for each separator."""
    result = []
    for item in items:
        max_bytes -= len(item) + 2
        if max_bytes < 0:
            break
        result.append(item)
    return result


def _format_fallbacks(fallbacks: Sequence[str]) -> str:
    """Join `fallbacks`, each truncated to an equal size, so that a long one displaces no other."""
    fallbacks = fallbacks[:20]
    max_length = _FALLBACK_BYTES // len(fallbacks)
    causes = []
    for cause in fallbacks:
        text = " ".join(cause.split())[:max_length]
        while len(escaped := _percent_encode(text, _UNESCAPED_CHARACTERS + " ")) > max_length:
            text = text[: len(text) * 9 // 10]
        causes.append(escaped.strip())
    return "; ".join(causes)


def _build_citation_headers(evidence: Sequence[Evidence], max_bytes: int) -> dict[str, str]:
    """Return complete citations as ASCII JSON within `max_bytes`. Each item's first citation has priority."""
    citations = list_references(evidence)
    remaining_bytes = max_bytes - 1
    entries = {}
    is_repeat = [
        index > 0 and citations[index - 1].number == citation.number
        for index, citation in enumerate(citations)
    ]
    for index in sorted(range(len(citations)), key=is_repeat.__getitem__):
        fields = {name: value for name, value in asdict(citations[index]).items() if value not in ("", None)}
        if len(entry := json.dumps(fields, separators=(",", ":"), default=str)) < remaining_bytes:
            entries[index] = entry
            remaining_bytes = remaining_bytes - len(entry) - 1
    headers = {"x-treeshot-citations": f"[{','.join(entries[index] for index in sorted(entries))}]"}
    if omitted := len(citations) - len(entries):
        headers["x-treeshot-citations-omitted"] = str(omitted)
    return headers


@lru_cache(256)
def _escape_stage_name(stage: str) -> str:
    """Percent-encode `stage`, because a plugin may use any name."""
    return _percent_encode(stage, "")


def _percent_encode(text: str, safe_characters: str) -> str:
    return quote(text, safe_characters, errors="replace")
