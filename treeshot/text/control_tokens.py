"""Escape text that looks like a model's control tokens, and strip the thinking block from a reply."""

import re
from functools import lru_cache

# The target's tokenizer is unknown, so this matches the token syntax of common model families:
# <|im_start|>, <｜User｜>, <|turn>, <end_of_turn>, <image>, </s>, <<SYS>>, [INST], [IMG_END].
# Tags and identifiers such as <b>, <answer>, vector<size_t> or [MAX_SIZE] have the same syntax, so tokens
# without a vertical bar are matched by name. The embedded model also escapes its own tokenizer's tokens.
_ANGLE_TOKEN_NAMES = r"""
    (?:image|img|video|audio|s|bos|eos|pad|unk|mask|sep|cls|think|sys|box|ref|quad|sop|eop|global-img
        |unused|loc|seg)\d*
    | (?:start|end|begin|beginning)_(?:of|function)_\w{1,30}
    | (?:im|img|image|vision|vid|video|vi|audio|patch|box|ref|quad|role|turn|think|bos|eos|pad|unk|mask)
        _(?:start|begin|end|pad|patch|frame|context|col|sep|newline|break|placeholder|token|soft_token)
    | (?:tools?|function)_(?:calls?|responses?|results?|outputs?|list|sep)(?:_begin|_start|_end)?
    | (?:extra|extra_id|reserved|reserved_token|special|special_token|custom_token|unused|loc)_\d{1,6}
    | (?:fim|jupyter)[_-]\w{1,20} | row_\d{1,3}_col_\d{1,3} | fake_token_around_image
    | arg_(?:key|value) | issue_(?:start|comment|closed) | file_sep | repo_name | gh_stars | empty_output
"""
_SQUARE_TOKEN_NAMES = r"""
    INST | IMG(?:_BREAK|_END)? | [gs]?MASK | THINK | ARGS | SYSTEM_PROMPT | MODEL_SETTINGS | AVAILABLE_TOOLS
    | TOOL_(?:CALLS|RESULTS|CONTENT) | CALL_ID | BEGIN_AUDIO | (?:NEXT|REPEAT)_AUDIO_TEXT
    | STREAMING_(?:PAD|WORD) | UNUSED_TOKEN_\d{1,6}
"""
_CONTROL_TOKEN = re.compile(
    rf"""<(?=[|｜] | [^\s<>|｜]{{1,60}}[|｜]> | /?(?i:{_ANGLE_TOKEN_NAMES})>)
    | \[(?=/?(?:{_SQUARE_TOKEN_NAMES})\])""",
    re.VERBOSE,
)
_CACHED_LENGTHS = range(4_000, 200_000)


def escape_control_tokens(text: str) -> str:
    """Insert a space after the opening bracket of each control token in `text`. Idempotent."""
    return _escape_cached(text) if len(text) in _CACHED_LENGTHS else _escape_uncached(text)


def strip_thinking(reply: str) -> str:
    """Return the text after the last `</think>` tag, or an empty string if the thinking is truncated."""
    text = reply.rpartition("</think>")[2]
    return "" if text.lstrip().startswith("<think>") else text


def _escape_uncached(text: str) -> str:
    return _CONTROL_TOKEN.sub(r"\g<0> ", text)


# A search renders the same long question in every prompt.
_escape_cached = lru_cache(maxsize=32)(_escape_uncached)
