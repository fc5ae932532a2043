"""Keys for the test gateway, which has no database. Importing this also replaces the encoder and adds sources."""

import pytest
from litellm.proxy._types import UserAPIKeyAuth

import tests.support.serve_colours  # noqa: F401
from tests.support.sources import FACT, MAP, install_sources, make_constant_source
from treeshot.evidence import Evidence


async def echo_question(query):
    """A source whose evidence shows the question as treeshot received it, reversed so that no guardrail masks it."""
    return [Evidence("echo", query.ask.turn.text[::-1])]


install_sources(pytest.MonkeyPatch(), facts=make_constant_source(FACT, MAP), echo=echo_question)

KEYS = {
    "sk-admin": {"user_role": "proxy_admin"},
    "sk-team": {"team_id": "auditors"},
    "sk-plain": {"user_id": "someone", "metadata": {"treeshot_collections": ["secret"]}},
}


async def authenticate_key(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, **KEYS[api_key])


def accept(reply):
    """A post-call rule that accepts every reply. LiteLLM imports its module before the callback's."""
    return True
