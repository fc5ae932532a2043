"""Model backends reached over HTTP: OpenAI-compatible servers and LiteLLM providers."""
