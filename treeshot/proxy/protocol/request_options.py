"""Parse a request's options, and check that the server allows the plugins that they name."""

from collections.abc import Mapping
from typing import cast, get_args
from urllib.parse import unquote

from treeshot.errors import BadInput
from treeshot.pipeline import RequestOptions
from treeshot.plugins import registry
from treeshot.proxy.protocol.upstream import HTTPError
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.settings.selection import ShotFormat, parse_source_names

MODEL_SUFFIX_MARKER = "@treeshot:"
_OPTION_NAMES = ("rerank", "shots", "shot-format", "collection", "sources", "deadline-ms")
_HEADER_BY_OPTION = {name: f"x-treeshot-{name}".encode() for name in _OPTION_NAMES}
_EMPTY_OPTIONS = RequestOptions()


def read_options(runtime: Runtime, headers: Mapping[bytes, bytes], suffix: str = "") -> RequestOptions:
    """Parse the options in `headers` and in the model name's `suffix`. Headers take precedence."""
    raw_values = _parse_suffix(suffix) if suffix else {}
    for name, header in _HEADER_BY_OPTION.items():
        if value := headers.get(header):
            raw_values[name] = value.decode(errors="replace")
    if not raw_values:
        return _EMPTY_OPTIONS
    options = _parse_options({name: unquote(value).strip() for name, value in raw_values.items()})
    runtime.pipeline.validate_options(options)
    requested_plugins = {
        "rerankers": [options.rerank] if options.rerank else [],
        "sources": options.sources or (),
    }
    for kind, names in list_allowed_plugins(runtime.settings).items():
        if not set(requested_plugins[kind]) <= set(names):
            raise HTTPError(403, f"this server offers only these {kind}: {', '.join(names)}")
    return options


def list_allowed_plugins(settings: Settings) -> dict[str, list[str]]:
    """Return the names of the rerankers and sources that a client may request."""
    return {
        "rerankers": sorted(filter(settings.allows_reranker, registry.get_entry_points("reranker"))),
        "sources": sorted(filter(settings.allows_source, registry.get_entry_points("source"))),
    }


def _parse_suffix(suffix: str) -> dict[str, str]:
    raw_values = {}
    for item in suffix.split(","):
        name, _, value = item.partition("=")
        name = name.strip().lower().replace("_", "-")
        if name not in _OPTION_NAMES or not value:
            raise BadInput(
                f"{item[:80]!r} in the model's suffix is not NAME=VALUE with one of {', '.join(_OPTION_NAMES)}"
            )
        raw_values[name] = value
    return raw_values


def _parse_options(raw_values: Mapping[str, str]) -> RequestOptions:
    rerank = raw_values.get("rerank")
    shot_format = raw_values.get("shot-format", "").lower()
    if shot_format and shot_format not in get_args(ShotFormat):
        raise BadInput(
            f"shot-format must be one of {', '.join(get_args(ShotFormat))}, got {shot_format[:40]!r}"
        )
    return RequestOptions(
        collection=raw_values.get("collection") or None,
        rerank=rerank.lower() if rerank else None,
        shots=_parse_integer(raw_values, "shots"),
        shot_format=cast(ShotFormat, shot_format) or None,
        sources=parse_source_names(raw_values.get("sources")),
        deadline_ms=_parse_integer(raw_values, "deadline-ms"),
    )


def _parse_integer(raw_values: Mapping[str, str], name: str) -> int | None:
    if name not in raw_values:
        return None
    value = raw_values[name]
    if not (value.isascii() and value.isdigit() and len(value) < 20):
        raise BadInput(f"{name} must be a whole number, not {value[:40]!r}")
    return int(value)
