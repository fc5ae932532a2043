"""Run a request's guardrails on the shots and evidence that treeshot adds to it."""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

from litellm.proxy import proxy_server

from treeshot.augmentation.augmented_request import Augmentation
from treeshot.concurrency import gather_or_cancel
from treeshot.errors import TreeshotError
from treeshot.text.json_answers import parse_json_answer

_METADATA_FIELDS = "metadata", "litellm_metadata"
_CONTEXT_FIELDS = "model", "user", "proxy_server_request", "litellm_call_id"


class GuardrailScanner:
    """Applies the pre-call and during-call guardrails of one deployment call.

    `kwargs` are the call's arguments, with the gateway's name for the model.
    """

    def __init__(self, key: Any, call_type: str, prompt_field: str, kwargs: Mapping[str, Any]) -> None:
        self._key = key
        self._call_type = call_type
        self._prompt_field = prompt_field
        self._kwargs = kwargs

    async def scan_additions(self, augmentation: Augmentation) -> list[Any]:
        """Return the augmented prompt with the additions masked. Raises TreeshotError if any is blocked.

        The client's content has already been scanned and is not scanned again, because masking need not be
        idempotent.
        """
        contents = await gather_or_cancel(
            self._scan_content(addition.content) for addition in augmentation.additions
        )
        masked_additions = [
            replace(addition, content=content)
            for addition, content in zip(augmentation.additions, contents, strict=True)
        ]
        if any(item.tool_name and parse_json_answer(str(item.content)) is None for item in masked_additions):
            raise TreeshotError("made the arguments of a tool call invalid, sent the original")
        return augmentation.build_messages(self._kwargs[self._prompt_field], masked_additions)

    async def _scan_content(self, content: Any) -> Any:
        """Scan `content` as a request's only user message, because many guardrails read only the last one."""
        data = self._build_scan_request(content)
        model = data["model"]
        hooks = proxy_server.proxy_logging_obj
        arguments = {"user_api_key_dict": self._key, "call_type": self._call_type}
        try:
            data = await hooks.pre_call_hook(data=data, guardrails_only=True, **arguments)
            await hooks.during_call_hook(data=data, **arguments)
        except Exception as error:  # noqa: BLE001
            # The error's message may quote the blocked text.
            raise TreeshotError(
                f"blocked the additions ({type(error).__name__}), sent the original"
            ) from None
        if data["model"] != model or data.get("mock_response"):
            raise TreeshotError("rerouted or answered the additions, sent the original")
        [message] = (message for message in data[self._prompt_field] if message.get("role") == "user")
        return message["content"]

    def _build_scan_request(self, content: Any) -> dict[str, Any]:
        """Copy what guardrails modify, so that a scan changes neither the client's request nor its session."""
        kwargs = self._kwargs
        data = {field: copy(kwargs[field]) for field in _CONTEXT_FIELDS if field in kwargs}
        metadata_by_field = {field: kwargs[field] for field in _METADATA_FIELDS if kwargs.get(field)}
        guardrails: list[Any] = []
        for source in kwargs, *metadata_by_field.values():  # `kwargs` lists the deployment's own guardrails
            names = source.get("guardrails") or []
            guardrails += [names] if isinstance(names, str) else names
        for field, metadata in metadata_by_field.items():
            data[field] = {
                name: copy(value) if isinstance(value, dict | list) else value
                for name, value in metadata.items()
                if name != "session_id"
            } | {"guardrails": list(guardrails)}
        data[self._prompt_field] = [{"role": "user", "content": deepcopy(content)}]
        return data
