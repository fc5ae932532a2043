"""Retrieve and rerank: turn a parsed question and resolved options into a `Selection`."""

from treeshot.pipeline.options import HeldOut, RequestOptions, ResolvedOptions
from treeshot.pipeline.pipeline import Pipeline
from treeshot.pipeline.selection import Selection
from treeshot.pipeline.trace import Fallback, Trace

__all__ = ["Fallback", "HeldOut", "Pipeline", "RequestOptions", "ResolvedOptions", "Selection", "Trace"]
