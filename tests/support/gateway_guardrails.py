"""Custom guardrails for the test gateway, one for each of LiteLLM's interfaces."""

import json

from fastapi import HTTPException
from litellm.integrations.custom_guardrail import CustomGuardrail


class MaskingGuardrail(CustomGuardrail):
    """Masks three words. It also doubles "!", which shows how often a text was scanned."""

    async def apply_guardrail(self, inputs, request_data, input_type, logging_obj=None):
        texts = inputs.get("texts", [])
        for word in "scarlet", "Zorb", "Alice":
            texts = [text.replace(word, "[MASKED]") for text in texts]
        return {**inputs, "texts": [text.replace("!", "!!") for text in texts]}


class BlockingGuardrail(CustomGuardrail):
    """Blocks two words. Like many vendors' guardrails, it reads only the last message."""

    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        await self.async_moderation_hook(data, user_api_key_dict, call_type)
        return data

    async def async_moderation_hook(self, data, user_api_key_dict, call_type):
        text = json.dumps((data.get("input") or data["messages"])[-1])
        for word in "scarlet", "Zorb":
            if word in text:
                raise HTTPException(400, f"{word} is forbidden")


class ReroutingGuardrail(CustomGuardrail):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        return data | {"model": "fallback"} if "scarlet" in json.dumps(data["messages"]) else data
