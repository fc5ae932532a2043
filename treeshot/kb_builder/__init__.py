"""Build a knowledge base: import, embed, annotate and export examples, documents and triples."""
