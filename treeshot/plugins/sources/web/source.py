"""The `web` source: search results from Serper or SearXNG. Only the question's text is sent."""

import re
from collections.abc import Sequence

from treeshot.errors import TreeshotError
from treeshot.evidence import Evidence
from treeshot.plugins.contract import Query
from treeshot.plugins.services import Services
from treeshot.plugins.sources.web.client import WebSearchClient
from treeshot.settings.selection import parse_source_names

MAX_QUERY_CHARACTERS = 300
"""A search engine reads only the first few dozen words."""

_OPERATOR_REPLACEMENTS = (
    (r"[\x00-\x1f\x7f\ud800-\udfff\"“”«»()|]", " "),
    (r"(?<![^\W\d])([^\W\d]+):(?=\S)", r"\1 "),  # site:, filetype: and the like
    (r"(?<!\S)[!:?<-]*?<(?=\d)", "< "),  # SearXNG's time limit
    (r"(?<!\S)[!:?-]*?-(?=\d)", "−"),  # a minus sign, which would exclude the number
    (r"(?<!\S)[!:?-]+", ""),  # SearXNG's engines, redirects and languages; an excluded word
    (r"\bOR\b", "or"),
    (r"\bAND\b", "and"),
)


async def retrieve(query: Query) -> Sequence[Evidence]:
    client = query.services.shared(_create_client)
    if not is_allowed(query):
        raise TreeshotError(
            "it is off until the operator lists web in allowed_sources, sources or the collection's default sources"
        )
    if not (search_query := await query.services.call(build_search_query, query.ask.problem.question)):
        return []
    result = await client.search_web(search_query, query.deadline)
    query.workings["web"] = {"query": search_query, "unresponsive": result.unresponsive_engines}
    return result.evidence


def is_allowed(query: Query) -> bool:
    """Return whether the operator listed `web` by name. Configuring a service grants no permission."""
    settings = query.settings
    default_sources = parse_source_names(query.state.defaults.get("sources"))
    return any(
        "web" in (names or ()) for names in (settings.allowed_sources, settings.sources, default_sources)
    )


def build_search_query(question: str) -> str:
    """Return `question` with search operators removed, or "" if it has no alphanumeric character.

    Truncate it to the `MAX_QUERY_CHARACTERS` that end at the last question mark, or else to its beginning.
    """
    end = max(question.rfind("?") + 1, question.rfind("？") + 1, MAX_QUERY_CHARACTERS)
    search_query = question[end - MAX_QUERY_CHARACTERS : end]
    if end > MAX_QUERY_CHARACTERS:
        search_query = re.sub(r"^\S{1,20}\s", "", search_query)
    for operator, replacement in _OPERATOR_REPLACEMENTS:
        search_query = re.sub(operator, replacement, search_query)
    return " ".join(search_query.split()) if any(map(str.isalnum, search_query)) else ""


def _create_client(services: Services) -> WebSearchClient:
    return WebSearchClient(services)
