from tests.support.graph_fixtures import extractor, index_documents, store_documents
from tests.support.graph_registry import add_triples, create_registry, graph

__all__ = ["add_triples", "create_registry", "extractor", "graph", "index_documents", "store_documents"]
