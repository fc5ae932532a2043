"""Locate the question in a request, and the insertion points for its shots and evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from treeshot.augmentation.additions import InsertionPoint
from treeshot.augmentation.api_formats import ApiFormat, get_conversation_field
from treeshot.augmentation.content_parts import (
    MAX_PARTS,
    ContentPart,
    Message,
    count_parts,
    extract_parts,
    extract_tool_result_parts,
    filter_images,
    has_cache_breakpoint,
    has_tool_result,
    is_cache_breakpoint,
    is_tool_result_block,
    list_blocks,
    list_messages,
)
from treeshot.errors import TreeshotError
from treeshot.prompts.output_format import extract_output_format
from treeshot.types import OutputFormat

# A request past one of these limits is forwarded untouched.
MAX_QUESTION_CHARACTERS = 100_000
"""For each of the question, the system prompt and the last user turn."""
MAX_OPTIONS = 1_000
_MAX_NAME_CHARACTERS = 1024
_FORMAT_CONSTRAINT_FIELDS = {
    "tools",
    "functions",
    "regex",
    "ebnf",
    "grammar",
    "json_schema",
    "structured_outputs",
}


@dataclass(frozen=True, slots=True)
class LastTurn:
    """The last user turn, for which evidence is retrieved."""

    evidence_point: InsertionPoint
    text: str
    """Empty if it is the turn that shots are chosen for."""
    is_follow_up: bool
    precedes_evidence: bool = False
    """Whether `evidence_point` is after the turn, so that the evidence must repeat the question."""


@dataclass(frozen=True, slots=True)
class QuestionLocation:
    api_format: ApiFormat
    parts: tuple[ContentPart, ...]
    system: str
    strict_format: bool
    output: OutputFormat | None
    reply_tokens: int | None
    shot_point: InsertionPoint
    start: int
    """The index of the first message with the question's images."""
    end: int
    """The index after the question's last message."""
    is_follow_up: bool
    """Whether the conversation continues after the question."""
    image_count: int
    """The number of images in the request."""
    image_detail: str
    """The `detail` of the question's first image, or an empty string."""
    last_turn: LastTurn
    character_count: int
    """The total length of the request's text and tool definitions."""
    model: str
    user: str
    """The end user's identifier, or an empty string."""


@dataclass(frozen=True, slots=True)
class _MessageRun:
    """Consecutive user messages, because a client may split image and text, or consecutive tool results."""

    start: int
    end: int
    parts: tuple[ContentPart, ...]
    is_tool_result: bool = False

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if isinstance(part, str))


def find_question(
    request: Mapping[str, Any], api_format: ApiFormat, allow_text_only: bool = False
) -> QuestionLocation | None:
    """Return the earliest user turn or tool result with the latest images, so that later turns get the same shots.

    A tool result's images are combined with the user's text. If there is no image, return the last user turn if
    `allow_text_only` is set, and otherwise None. Raise TreeshotError if the request exceeds a size limit or
    uses a stored conversation.
    """
    messages = _read_messages(request, api_format)
    user_runs = _find_runs(messages, lambda message: message.get("role") == "user", extract_parts)
    user_turns = [run for run in user_runs if run.parts]
    run = _find_image_run(messages, user_turns) or (
        user_turns[-1] if allow_text_only and user_turns else None
    )
    if run is None:
        return None
    if api_format == "responses" and request.get("conversation"):
        raise TreeshotError("shots and evidence would be saved into the caller's conversation")
    text_turn = run
    parts = run.parts
    if run.is_tool_result:
        text_turn = next((turn for turn in reversed(user_turns) if turn.start <= run.end and turn.texts), run)
        parts = (*filter_images(run.parts), *(() if text_turn is run else text_turn.texts))
    _require_short_text(parts, "question")
    system_messages = list(
        takewhile(lambda message: message.get("role") in ("system", "developer"), messages)
    )
    system_field = request.get("system" if api_format == "anthropic" else "instructions")
    system_parts = [
        part for message in ({"content": system_field}, *system_messages) for part in extract_parts(message)
    ]
    system_text = _join_text(system_parts, "system prompt")

    # Additions go next to the question if inserting earlier would invalidate the client's cached prefix. A later
    # breakpoint counts too: clients move theirs with each turn, and the shots must stay at one index. A
    # continued response may open with the results of the tool calls that ended the previous one.
    is_prefix_fixed = bool(
        (api_format == "responses" and request.get("previous_response_id"))
        or is_cache_breakpoint(request)
        or any(map(has_cache_breakpoint, messages[len(system_messages) :]))
    )
    nearest_point = _find_nearest_point(messages, run, user_runs)
    if user_turns and not (run.is_tool_result and is_prefix_fixed and user_turns[-1].end <= run.start):
        last_turn = _describe_last_turn(messages, user_turns[-1], text_turn, allow_text_only)
    else:
        last_turn = LastTurn(nearest_point, "", _has_follow_up(messages[run.end :]), precedes_evidence=True)

    end = max(run.end, text_turn.end)
    all_parts = [part for message in messages for part in _extract_all_parts(message)]
    text_length = sum(len(part) for part in all_parts if isinstance(part, str))
    # The only tool of a conversation that it has supplied an image to is not the format of the answer.
    output = extract_output_format(request, allow_optional_tool=not run.is_tool_result)
    return QuestionLocation(
        api_format=api_format,
        parts=parts,
        system=system_text,
        strict_format=output is not None or _requires_strict_format(request),
        output=output,
        reply_tokens=_get_max_tokens(request),
        shot_point=nearest_point if is_prefix_fixed else InsertionPoint(len(system_messages)),
        start=run.start,
        end=end,
        is_follow_up=_has_follow_up(messages[end:]),
        image_count=len(filter_images(all_parts)),
        image_detail=next((image.detail for image in filter_images(parts)), ""),
        last_turn=last_turn,
        character_count=text_length + len(system_text) + len(str(request.get("tools", ""))),
        model=_get_name(request.get("model")),
        user=_get_end_user(request),
    )


def _read_messages(request: Mapping[str, Any], api_format: ApiFormat) -> list[Message]:
    items = request.get(get_conversation_field(api_format))
    if api_format == "responses" and isinstance(items, str):
        return list_messages(items)
    if not isinstance(items, list | tuple):
        return []
    if len(items) > MAX_PARTS or sum(map(count_parts, items)) > MAX_PARTS:
        raise TreeshotError(f"the conversation has more than {MAX_PARTS:,} content parts")
    return [item if isinstance(item, Mapping) else {} for item in items]


def _find_runs(
    messages: Sequence[Message],
    is_member: Callable[[Message], bool],
    get_parts: Callable[[Message], list[ContentPart]],
    *,
    is_tool_result: bool = False,
) -> list[_MessageRun]:
    runs = []
    start = 0
    for is_match, group in groupby(messages, is_member):
        members = list(group)
        if is_match:
            parts = tuple(part for message in members for part in get_parts(message))
            runs.append(_MessageRun(start, start + len(members), parts, is_tool_result))
        start += len(members)
    return runs


def _find_image_run(messages: Sequence[Message], user_turns: Sequence[_MessageRun]) -> _MessageRun | None:
    """Return the earliest user turn or run of tool results that has the same images as the last one with any."""
    tool_runs = _find_runs(messages, has_tool_result, extract_tool_result_parts, is_tool_result=True)
    # In one Anthropic message, the tool results precede the user's own content.
    runs = sorted(
        (run for run in (*tool_runs, *user_turns) if filter_images(run.parts)), key=lambda run: run.start
    )
    if not runs:
        return None
    latest_images = set(filter_images(runs[-1].parts))
    return next(run for run in runs if set(filter_images(run.parts)) == latest_images)


def _find_nearest_point(
    messages: Sequence[Message], run: _MessageRun, user_runs: Sequence[_MessageRun]
) -> InsertionPoint:
    """Return the point for shots at `run` that follows its tool results and cache breakpoints."""
    if not run.is_tool_result:
        point = _find_content_point(messages, run)
        is_before_run = (point.message_index, point.part_index) == (run.start, 0)
        return InsertionPoint(run.start) if is_before_run else point
    adjacent_run = next((other for other in user_runs if other.start <= run.end <= other.end), None)
    return _find_content_point(messages, adjacent_run) if adjacent_run else InsertionPoint(run.end, 0)


def _find_content_point(messages: Sequence[Message], run: _MessageRun) -> InsertionPoint:
    """Return the first point in the user messages of `run` after every tool result and cache breakpoint.

    A breakpoint on the last part is ignored, because it does not precede the question.
    """
    point = InsertionPoint(run.start, 0, messages[run.start])
    follows_breakpoint = False
    for message_index in range(run.start, run.end):
        message = messages[message_index]
        for part_index, block in enumerate(list_blocks(message.get("content"))):
            if is_tool_result_block(block):
                point = InsertionPoint(message_index, part_index + 1, message)
            elif follows_breakpoint:
                point = InsertionPoint(message_index, part_index, message)
            follows_breakpoint = is_cache_breakpoint(block)
        follows_breakpoint |= is_cache_breakpoint(message)
    return point


def _describe_last_turn(
    messages: Sequence[Message], turn: _MessageRun, question_turn: _MessageRun, is_evidence_query: bool
) -> LastTurn:
    texts = () if turn is question_turn else turn.texts
    if is_evidence_query:
        _require_short_text(texts, "last user turn")
    text = "\n".join(texts)[:MAX_QUESTION_CHARACTERS]
    return LastTurn(_find_content_point(messages, turn), text, _has_follow_up(messages[turn.end :]))


def _extract_all_parts(message: Message) -> list[ContentPart]:
    own_parts = [] if message.get("role") == "tool" else extract_parts(message)
    return own_parts + extract_tool_result_parts(message)


def _require_short_text(parts: Sequence[object], name: str) -> None:
    if sum(len(part) for part in parts if isinstance(part, str)) > MAX_QUESTION_CHARACTERS:
        raise TreeshotError(f"the {name} has more than {MAX_QUESTION_CHARACTERS:,} characters")


def _join_text(parts: Sequence[object], name: str) -> str:
    _require_short_text(parts, name)
    return "\n".join(part for part in parts if isinstance(part, str))


def _get_name(value: object) -> str:
    return value[:_MAX_NAME_CHARACTERS] if isinstance(value, str) else ""


def _get_end_user(request: Mapping[str, Any]) -> str:
    metadata = request.get("metadata")
    anthropic_user = metadata.get("user_id") if isinstance(metadata, Mapping) else None
    return _get_name(request.get("safety_identifier") or request.get("user") or anthropic_user)


def _has_follow_up(later_messages: Sequence[Message]) -> bool:
    """Return whether `later_messages` continue the chat. A trailing assistant message is only a prefill."""
    return any(message.get("role") != "assistant" for message in later_messages)


def _get_max_tokens(request: Mapping[str, Any]) -> int | None:
    limits = (request.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _requires_strict_format(request: Mapping[str, Any]) -> bool:
    """Return whether a shot with free-text reasoning would violate the requested response format."""
    text = request.get("text")
    response_format = request.get("response_format") or (
        text.get("format") if isinstance(text, Mapping) else None
    )
    return response_format not in (None, {"type": "text"}) or any(
        value
        for name, value in request.items()
        if name in _FORMAT_CONSTRAINT_FIELDS or name.startswith("guided_")
    )
