"""SPARQL and path finding over a collection's graph."""
