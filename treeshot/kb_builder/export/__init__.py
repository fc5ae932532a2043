"""Export a collection as a directory or as SQL migrations."""
