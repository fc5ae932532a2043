"""SPARQL parsing, validation and execution."""
