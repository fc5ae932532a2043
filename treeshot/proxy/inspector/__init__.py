"""The inspector at /ui."""
