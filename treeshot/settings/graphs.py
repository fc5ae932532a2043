"""Settings for SPARQL engines and remote endpoints."""

from typing import Annotated

from pydantic import Field, HttpUrl, SecretStr

from treeshot.settings.section import SettingsSection

Iri = Annotated[str, Field(pattern=r'^[a-zA-Z][a-zA-Z0-9+.-]*:[^\x00-\x20<>"{}|^`\\]*$')]


class EndpointSettings(SettingsSection):
    """A remote SPARQL 1.1 endpoint that replaces a collection's stored triples."""

    url: HttpUrl
    """URL of the endpoint. Redirects are not followed."""
    headers: dict[str, SecretStr] = Field(default_factory=dict)
    """HTTP headers sent with every query, such as `Authorization`."""
    graph: Iri | None = None
    """IRI sent as `default-graph-uri`. If unset, the endpoint uses its default graph."""
    labels: tuple[Iri, ...] = Field(
        default=(
            "http://www.w3.org/2000/01/rdf-schema#label",
            "http://www.w3.org/2004/02/skos/core#prefLabel",
            "http://rdf.freebase.com/ns/type.object.name",
            "http://schema.org/name",
            "http://xmlns.com/foaf/0.1/name",
        ),
        min_length=1,
    )
    """IRIs of the predicates that give an entity's name."""
    aliases: tuple[Iri, ...] = (
        "http://www.w3.org/2004/02/skos/core#altLabel",
        "http://rdf.freebase.com/ns/common.topic.alias",
    )
    """IRIs of the predicates that give an entity's alternative names."""
    descriptions: tuple[Iri, ...] = (
        "http://www.w3.org/2000/01/rdf-schema#comment",
        "http://schema.org/description",
        "http://rdf.freebase.com/ns/common.topic.description",
    )
    """IRIs of the predicates that give an entity's description."""
    language: str = Field(default="en", pattern=r"^[a-z]{2,8}(-[a-z0-9]{1,8})*$")
    """Language tag of the labels to use, in lower case. Labels without a tag are used too."""
    namespace: Iri | None = None
    """For a graph without labels: the IRI prefix under which a name is looked up, with underscores for
    spaces."""
    search: str | None = Field(default=None, pattern=r"\{word\}")
    """A SPARQL pattern for full-text search that binds `?e` to the entities that match `{word}`, which is
    replaced with a quoted lower-case word. If unset, a label must match the name as typed, or in lower, title
    or sentence case."""


class SparqlSettings(SettingsSection):
    """Limits on SPARQL queries and on the embedded engines that run them."""

    timeout_s: float = Field(default=5, gt=0, le=600)
    """Timeout for one query, in seconds."""
    memory_mb: int = Field(default=256, ge=64)
    """Memory limit for one query in MB, in addition to the graph itself."""
    max_rows: int = Field(default=1000, ge=1, le=100_000)
    """Maximum number of result rows of one query."""
    workers: int = Field(default=4, ge=1, le=64)
    """Maximum number of concurrent queries, on all embedded engines together and on each endpoint."""
    width: int = Field(default=50, ge=1, le=1000)
    """Maximum number of end nodes kept for one step of a path."""
    max_triples: int = Field(default=2_000_000, ge=1)
    """Maximum number of triples in all embedded engines of a process. The least recently used idle engine is
    evicted to stay within it. A single graph above the limit is rejected."""
    max_graphs: int = Field(default=8, ge=1)
    """Maximum number of embedded engines in a process."""
    prefixes: dict[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9]*$")], Iri] = Field(
        default_factory=dict
    )
    """Additional SPARQL prefixes, as in `{ ex = "http://example.org/" }`."""
    endpoints: dict[str, EndpointSettings] = Field(default_factory=dict)
    """Remote endpoints, keyed by collection name."""
