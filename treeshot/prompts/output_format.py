"""Read the structured reply that a chat, Responses or Anthropic Messages request asks for."""

import json
from collections.abc import Mapping
from typing import Any

from treeshot.errors import BadInput
from treeshot.types import OutputFormat

MAX_SCHEMA_CHARACTERS = 100_000
MAX_TOOL_NAME_CHARACTERS = 256


def extract_output_format(
    request: Mapping[str, Any], *, allow_optional_tool: bool = True
) -> OutputFormat | None:
    """Return the output format of the body `request`, or None if it asks for text or offers several tools.

    A forced tool takes precedence over a response format, and a response format over the only tool, which
    counts only if `allow_optional_tool` is set. Raise BadInput if the schema or tool name exceeds its limit.
    """
    tool, is_forced = _select_tool(request)
    tool_format = _parse_tool(tool) if is_forced or allow_optional_tool else None
    return tool_format if is_forced else _parse_response_format(request) or tool_format


def _select_tool(request: Mapping[str, Any]) -> tuple[object, bool]:
    """Return the only tool that the model may call, or None, and whether the model must call a tool."""
    tools = request.get("tools") or request.get("functions")
    choice = request.get("tool_choice") or request.get("function_call")
    if not isinstance(tools, list | tuple):
        return None, False
    match choice:
        case "none" | {"type": "none"}:
            return None, False
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return next((tool for tool in tools if _get_definition(tool).get("name") == name), None), True
        case {"allowed_tools": {"tools": [allowed], "mode": mode}} | {"tools": [allowed], "mode": mode}:
            allowed_name = _get_definition(allowed).get("name")
            tools = [tool for tool in tools if _get_definition(tool).get("name") == allowed_name]
            choice = mode
    is_forced = choice in ("required", "any") or (isinstance(choice, Mapping) and choice.get("type") == "any")
    return tools[0] if len(tools) == 1 else None, is_forced


def _get_definition(tool: object) -> Mapping[str, Any]:
    match tool:
        case {"function": Mapping() as definition} | (Mapping() as definition):
            return definition
    return {}


def _parse_tool(tool: object) -> OutputFormat | None:
    """Return None for a built-in or free-text tool, which has no parameter schema."""
    match _get_definition(tool):
        case {"name": str(name), "parameters": Mapping() as schema} | {
            "name": str(name),
            "input_schema": Mapping() as schema,
        }:
            if len(name) > MAX_TOOL_NAME_CHARACTERS:
                raise BadInput(f"the tool name has more than {MAX_TOOL_NAME_CHARACTERS} characters")
            return OutputFormat(_format_schema(schema), name)
    return None


def _parse_response_format(request: Mapping[str, Any]) -> OutputFormat | None:
    match request:
        case (
            {"response_format": {"json_schema": {"schema": Mapping() as schema}}}
            | {"response_format": {"schema": Mapping() as schema}}  # llama.cpp
            | {"text": {"format": {"schema": Mapping() as schema}}}  # Responses
            | {"output_config": {"format": {"schema": Mapping() as schema}}}  # Anthropic
            | {"output_format": {"schema": Mapping() as schema}}  # Anthropic's beta
            | {"structured_outputs": {"json": Mapping() | str() as schema}}  # vLLM
            | {"guided_json": Mapping() | str() as schema}  # vLLM before 0.12
            | {"json_schema": Mapping() | str() as schema}  # SGLang and llama.cpp
        ):
            return OutputFormat(_format_schema(schema))
        case (
            {"response_format": {"type": "json_object" | "json_schema"}}
            | {"text": {"format": {"type": "json_object" | "json_schema"}}}
            | {"structured_outputs": {"json_object": True}}
        ):
            return OutputFormat()
    return None


def _format_schema(schema: Mapping[str, Any] | str) -> str:
    """Return `schema` as one line of JSON in its own key order, or "" if it is empty."""
    try:
        if isinstance(schema, str):
            _require_short_schema(schema)
            schema = json.loads(schema or "{}")
        text = json.dumps(schema, ensure_ascii=False)
    except ValueError, TypeError, RecursionError:
        raise BadInput("the output schema is not valid JSON") from None
    _require_short_schema(text)
    # JSON can carry half a surrogate pair.
    return text.encode(errors="replace").decode() if schema and isinstance(schema, dict) else ""


def _require_short_schema(text: str) -> None:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise BadInput(f"the output schema has more than {MAX_SCHEMA_CHARACTERS:,} characters")
