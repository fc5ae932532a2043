"""Decide from the settings which kind of target is configured."""

from typing import Literal

from treeshot.models.remote.client import is_url
from treeshot.models.roles import EMBEDDED
from treeshot.settings import Settings


def get_target_kind(settings: Settings) -> Literal["url", "provider", "embedded"]:
    if settings.target is None or settings.target == EMBEDDED:
        return "embedded"
    return "url" if is_url(settings.target) else "provider"
