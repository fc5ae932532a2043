"""Discover plugins, including the built-in ones, through entry points."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import cast

from treeshot.errors import BadInput
from treeshot.plugins.contract import EvidenceJudge, Hooks, Reranker, Source


def load_source(name: str) -> Source:
    return cast(Source, _load_plugin("source", name))


def load_reranker(name: str) -> Reranker:
    return cast(Reranker, _load_plugin("reranker", name))


def get_hooks(plugin: object) -> Hooks:
    return getattr(plugin, "treeshot_hooks", None) or Hooks()


def get_evidence_judge(reranker_name: str) -> EvidenceJudge | None:
    """Return the reranker's evidence judge, or None if it has none or fails to load.

    The rerank stage reports load errors.
    """
    with suppress(Exception):
        return get_hooks(load_reranker(reranker_name)).judge_evidence
    return None


@cache
def get_entry_points(kind: str) -> Mapping[str, EntryPoint]:
    """Return the entry points of `kind` ("source" or "reranker"), keyed by name."""
    return {entry_point.name: entry_point for entry_point in entry_points(group=f"treeshot.{kind}s")}


def require_installed(kind: str, name: str) -> str:
    """Return `name` without loading the plugin. Raise BadInput if no such plugin is installed."""
    if name not in get_entry_points(kind):
        raise BadInput(
            f"unknown {kind} {name[:80]!r}; choose from {', '.join(sorted(get_entry_points(kind)))}"
        )
    return name


def _load_plugin(kind: str, name: str) -> object:
    return get_entry_points(kind)[require_installed(kind, name)].load()
