"""Load triples from files and extract them from passages."""
