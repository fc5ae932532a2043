"""Build the chat request that an application would send for a query."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treeshot.augmentation.content_parts import extract_parts, filter_images
from treeshot.errors import BadInput
from treeshot.prompts import question_parser
from treeshot.proxy.protocol.request_options import MODEL_SUFFIX_MARKER
from treeshot.types import Problem, Turn

QUESTION_PLACEHOLDER = "{{question}}"
_STREAMING_FIELDS = "stream", "stream_options"

type JsonObject = dict[str, Any]


@dataclass(frozen=True, slots=True)
class QueryRequest:
    body: JsonObject
    is_replay: bool
    """Whether `body` comes from the row or a template. If so, no sampling fields are added to it."""


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    template: JsonObject | None = None
    """A chat request body. Its fields replace those of every query."""
    instruction: str = ""
    """A line to append to every question."""
    model: str | None = None
    """Replaces the `model` of a row, but not that of `template`."""

    def build_request(self, problem: Problem, original: JsonObject | None = None) -> QueryRequest:
        """Return the request for `problem`. `original` is the row's own request, if it has one."""
        template = self.template or {}
        body: JsonObject
        if "messages" in template:
            body = {"messages": _fill_messages(template["messages"], problem)}
        else:
            body = dict(original or _build_default_body(problem))
        if "tools" in template and original is None:  # the stored schema is that of the tool's arguments
            body.pop("response_format", None)
        body |= {name: value for name, value in template.items() if name != "messages"}
        body = {name: value for name, value in body.items() if name not in _STREAMING_FIELDS}
        models = template.get("model"), self.model, body.pop("model", None)
        names = (str(model or "").partition(MODEL_SUFFIX_MARKER)[0] for model in models)
        if name := next(filter(None, names), None):
            body["model"] = name
        if self.instruction:
            body["messages"] = _append_instruction(body["messages"], self.instruction)
        return QueryRequest(body, is_replay=self.template is not None or original is not None)

    def validate_problems(self, problems: Sequence[Problem]) -> None:
        """Raise BadInput if the template would replace different questions with the same text."""
        messages = (self.template or {}).get("messages")
        if not messages or _find_question_index(messages) is None:
            return
        question_count = len({problem.stem for problem in problems})
        if question_count > 1 and QUESTION_PLACEHOLDER not in json.dumps(messages):
            raise BadInput(
                f"the queries have {question_count} different questions, but the messages of --request "
                f"contain no {QUESTION_PLACEHOLDER} placeholder"
            )


def read_template(path: Path) -> JsonObject:
    """Return the chat request body in the file `path`. Raise BadInput if it is anything else."""
    try:
        template = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"--request: cannot read {path} as JSON: {error}") from None
    if not isinstance(template, dict) or template.keys() & {"input", "instructions", "system"}:
        raise BadInput(f"--request: {path} must contain a /v1/chat/completions request body")
    messages = template.get("messages", [])
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("content"), str | list | None)
        for message in messages
    ):
        raise BadInput(f"--request: messages in {path} must be a list of objects with a role and content")
    return template


def _build_default_body(problem: Problem) -> JsonObject:
    system = [{"role": "system", "content": problem.system}] if problem.system else []
    body: JsonObject = {"messages": [*system, _build_question_message(problem)]}
    if problem.schema:
        json_schema = {"name": "answer", "schema": json.loads(problem.schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return body


def _build_question_message(problem: Problem) -> JsonObject:
    text = _format_question(problem)
    return Turn("user", (*problem.images, text) if text else problem.images).to_openai()


def _format_question(problem: Problem) -> str:
    return question_parser.build_question(replace(problem, images=())).turn.text.strip()


def _find_question_index(messages: Sequence[JsonObject]) -> int | None:
    """Return the index of the last user message, or None if the messages only precede the question."""
    for index in reversed(range(len(messages))):
        if messages[index].get("role") == "user":
            is_answered = any(message.get("role") == "assistant" for message in messages[index:])
            return None if is_answered and QUESTION_PLACEHOLDER not in json.dumps(messages) else index
    return None


def _fill_messages(template_messages: Sequence[JsonObject], problem: Problem) -> list[JsonObject]:
    """Replace the placeholders, and the images of the last user turn, with those of `problem`."""
    index = _find_question_index(template_messages)
    if index is None:
        return [*template_messages, _build_question_message(problem)]
    escaped_question = json.dumps(_format_question(problem))[1:-1]
    messages: list[JsonObject] = json.loads(
        json.dumps(template_messages).replace(QUESTION_PLACEHOLDER, escaped_question)
    )
    # A client may send the image and the text as consecutive user messages.
    for candidate in reversed(range(index + 1)):
        if messages[candidate].get("role") != "user":
            break
        if filter_images(extract_parts(messages[candidate])):
            index = candidate
            break
    parts = _list_parts(messages[index])
    image_indices = [position for position, part in enumerate(parts) if _is_image_part(part)]
    if not (image_indices or problem.images):
        return messages
    position = image_indices[0] if image_indices else 0
    sample = parts[position].get("image_url") if image_indices else None
    options = sample if isinstance(sample, Mapping) else {}  # keeps `detail`
    parts = [part for part in parts if not _is_image_part(part)]
    parts[position:position] = [
        {"type": "image_url", "image_url": {**options, "url": image.to_data_url()}}
        for image in problem.images
    ]
    messages[index]["content"] = parts
    return messages


def _is_image_part(part: object) -> bool:
    return bool(filter_images(extract_parts({"content": [part]})))


def _list_parts(message: JsonObject) -> list[Any]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _append_instruction(messages: Sequence[JsonObject], instruction: str) -> list[JsonObject]:
    """Return `messages` with `instruction` as the last line of the last user message."""
    user_indices = [index for index, message in enumerate(messages) if message.get("role") == "user"]
    if not user_indices:
        return [*messages, {"role": "user", "content": instruction}]
    index = user_indices[-1]
    message = messages[index]
    content: str | list[Any]
    match _list_parts(message):
        case _ if isinstance(message.get("content"), str):
            content = f"{message['content']}\n{instruction}".strip()
        case [*parts, {"type": "text", "text": str(text)} as last_part]:
            content = [*parts, {**last_part, "text": f"{text}\n{instruction}".strip()}]
        case parts:
            content = [*parts, {"type": "text", "text": instruction}]
    return [*messages[:index], message | {"content": content}, *messages[index + 1 :]]
