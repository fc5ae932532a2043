"""Fake sources, registered like an installed package's entry points."""

from types import SimpleNamespace

from tests.support.fakes import make_image
from treeshot.evidence import Citation, Evidence
from treeshot.images import normalise
from treeshot.plugins import registry

FACT = Evidence("facts", "Zorb is the capital of Quux.", citations=(Citation("atlas.pdf", 7),))
MAP = Evidence(
    "facts",
    "A map of Quux.",
    (normalise(make_image("green")),),
    (Citation("Maps", url="https://maps.example/q"),),
)


def install_sources(monkeypatch, **sources):
    for name, source in sources.items():
        entry_point = SimpleNamespace(load=lambda source=source: source)
        monkeypatch.setitem(registry.get_entry_points("source"), name, entry_point)


def make_constant_source(*items):
    """Return a source that always returns `items`, and records its queries in `queries`."""

    async def get_evidence(query):
        get_evidence.queries.append(query)
        return items

    get_evidence.queries = []
    return get_evidence
