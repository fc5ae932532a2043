"""The official OpenAI client, configured for a test proxy."""

import openai


def create_client(proxy):
    return openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="client-key", max_retries=0)
