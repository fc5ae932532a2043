"""Postgres storage for examples, documents, graphs and their vectors. Every function blocks."""
