"""Augment one gateway request, and retry a deployment that rejects the augmented prompt."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Any

from litellm._internal_context import resent_on

from treeshot.augmentation.api_formats import ApiFormat, get_conversation_field
from treeshot.augmentation.augmented_request import Augmentation, TargetAttempt
from treeshot.augmentation.augmenter import Augmenter
from treeshot.augmentation.content_parts import InlineImage, inline_links
from treeshot.isolation.worker_processes import current_client
from treeshot.pipeline import RequestOptions
from treeshot.proxy.gateway.guardrails import GuardrailScanner
from treeshot.proxy.gateway.streams import starts_with_error
from treeshot.proxy.protocol.rejections import is_prompt_rejection
from treeshot.settings import Settings

Endpoint = Callable[..., Awaitable[Any]]

API_FORMAT_BY_CALL_TYPE: Mapping[str, ApiFormat] = {
    "acompletion": "chat",
    "aresponses": "responses",
    "anthropic_messages": "anthropic",
}
"""By LiteLLM call type, which is also the name of the endpoint function."""

_MAX_ERROR_CHARACTERS = 4096  # an error message may echo the whole prompt


class GatewayRequest:
    def __init__(self, call_type: str, key: Any, augmenter: Augmenter, settings: Settings) -> None:
        self.call_type = call_type
        self.options: RequestOptions | None = None
        """None if the request's options are invalid, in which case it is not augmented."""
        self.augmentation = Augmentation()
        """That of the latest deployment call. The router's retries of one model and prompt share it."""
        self._api_format = API_FORMAT_BY_CALL_TYPE[call_type]
        self._prompt_field = get_conversation_field(self._api_format)
        self._key = key
        self._augmenter = augmenter
        self._guardrail_timeout = settings.retrieval_timeout_ms / 1000
        self._model_and_prompt: tuple[str, Any] | None = None
        self._prompt: Any = None
        """The prompt that `augmentation` was made for."""
        self._inline_images: dict[str, InlineImage] = {}
        """The single-use links that this request has used up."""

    async def call_deployment(self, endpoint: Endpoint, kwargs: dict[str, Any]) -> Any:
        """Call `endpoint` with the augmented prompt, then with smaller ones, and finally with the client's.

        The caller, usually LiteLLM's router, sees only the last result.
        """
        if self.options is None:
            return await endpoint(**kwargs)
        metadata = kwargs.get("metadata" if self._api_format == "chat" else "litellm_metadata") or {}
        model = str(metadata.get("model_group") or kwargs.get("model"))
        await self._augment_prompt(kwargs | {"model": model}, self.options)
        augmentation = self.augmentation
        if augmentation.question is None and not self._inline_images:
            return await endpoint(**kwargs)
        kwargs = kwargs | {self._prompt_field: self._prompt}

        async def call_endpoint() -> TargetAttempt[Any]:
            prompt = await self._build_prompt(kwargs | {"model": model})
            try:
                # Without resent_on, LiteLLM logs the failure, which counts towards the deployment's cooldown and
                # releases the request's budget reservation and concurrency slot.
                with resent_on(_is_prompt_rejection) if augmentation.has_additions else nullcontext():
                    response = await endpoint(**kwargs | {self._prompt_field: prompt})
                    is_rejected = await starts_with_error(response)
            except Exception as error:  # noqa: BLE001 - raised below, unless the call is retried
                status = _get_status(error)
                return TargetAttempt(error, status, f"status {status}" if _is_prompt_rejection(error) else "")
            if is_rejected and augmentation.has_additions:
                await response.aclose()
            return TargetAttempt(response, rejection="error event" if is_rejected else "")

        result = await augmentation.send_with_retries(call_endpoint)
        if isinstance(result, Exception):
            raise result
        return result

    async def _augment_prompt(self, kwargs: dict[str, Any], options: RequestOptions) -> None:
        """Augment again for a router fallback, because its model has its own limits and may replace the prompt."""
        prompt = kwargs.get(self._prompt_field)
        if self._model_and_prompt == (kwargs["model"], prompt):
            return
        self._model_and_prompt = kwargs["model"], prompt
        if self._inline_images and isinstance(prompt, list):
            prompt = inline_links(prompt, self._inline_images)
        self._prompt = prompt
        with current_client.set(options.client):
            request = kwargs | {self._prompt_field: prompt}
            self.augmentation = await self._augmenter.augment_mapping(request, options, self._api_format)
        self._inline_images |= self.augmentation.inline_images

    async def _build_prompt(self, kwargs: Mapping[str, Any]) -> Any:
        """Return the prompt with the additions as the guardrails leave them, or without if they block any."""
        augmentation = self.augmentation
        if augmentation.has_additions:
            with augmentation.trace.run_stage("guardrail"):
                async with asyncio.timeout(self._guardrail_timeout):
                    scanner = GuardrailScanner(self._key, self.call_type, self._prompt_field, kwargs)
                    return await scanner.scan_additions(augmentation)
            augmentation.remove_additions()
        return augmentation.build_messages(self._prompt) if augmentation.inline_images else self._prompt


def _is_prompt_rejection(error: Exception) -> bool:
    headers = getattr(error, "litellm_response_headers", None) or getattr(error, "headers", None) or {}
    return is_prompt_rejection(
        _get_status(error),
        str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace"),
        has_retry_after="retry-after" in headers or "retry-after-ms" in headers,
    )


def _get_status(error: Exception) -> int:
    status = getattr(error, "status_code", None)
    return status if isinstance(status, int) else 500
