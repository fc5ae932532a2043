"""Parse raw rows into examples and merge them into a collection."""
