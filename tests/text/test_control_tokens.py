import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.text.control_tokens import escape_control_tokens, strip_thinking


@pytest.mark.parametrize("reply", ["cat", "<think>dog</think>cat", "dog</think>owl</think>cat"])
def test_strip_thinking_any_reply_returns_text_after_last_tag(reply):
    assert strip_thinking(reply) == "cat"


def test_escape_control_tokens_ordinary_brackets_are_unchanged():
    text = "Is a<b and [1, 2] in <b>bold</b>? <answer>x</answer>"
    assert escape_control_tokens(text) == text


def test_strip_thinking_unterminated_block_returns_empty_string():
    assert strip_thinking("\n<think>It may be a cat") == ""


IDENTIFIER_WORDS = st.sampled_from(
    ["size", "t", "max", "uint8", "user", "id", "start", "end", "date", "file"]
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(IDENTIFIER_WORDS, min_size=2, max_size=4).map("_".join))
def test_escape_control_tokens_bracketed_identifiers_are_unchanged(name):
    text = f"vector<{name}> items[{name.upper()}]; <{name}>1</{name}> <{name.upper()}>"
    assert escape_control_tokens(text) == text


CONTROL_TOKENS = [
    "<|im_start|>",
    "<｜User｜>",
    "<|turn>",
    "<turn|>",
    "<end_of_turn>",
    "<start_of_image>",
    "<image_soft_token>",
    "</s>",
    "<end_of_utterance>",
    "<fake_token_around_image>",
    "<row_1_col_2>",
    "<tool_call>",
    "</tool_response>",
    "<IMG_CONTEXT>",
    "<im_start>",
    "<extra_id_0>",
    "<SPECIAL_12>",
    "<fim_prefix>",
    "<arg_key>",
    "<start_function_call>",
    "<image>",
    "<<SYS>>",
    "[INST]",
    "[/INST]",
    "[IMG_END]",
    "[IMG_BREAK]",
    "[TOOL_CALLS]",
    "[/TOOL_RESULTS]",
    "[AVAILABLE_TOOLS]",
    "[SYSTEM_PROMPT]",
    "[gMASK]",
]


@pytest.mark.parametrize("token", CONTROL_TOKENS)
@settings(derandomize=True, max_examples=10, deadline=None)
@given(prefix=st.text("ab <[_", max_size=6), suffix=st.text("ab >]_", max_size=6))
def test_escape_control_tokens_model_token_is_escaped_in_any_context(token, prefix, suffix):
    escaped_text = escape_control_tokens(prefix + token + suffix)
    assert token not in escaped_text
    assert escape_control_tokens(escaped_text) == escaped_text
