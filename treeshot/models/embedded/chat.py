"""Encode prompts as token ids with the model's chat template."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import PIL.Image
from cachetools import LRUCache

from treeshot.images import Image
from treeshot.models.contract import ModelError
from treeshot.models.tokens import PROBE_CONVERSATION, PROBE_PROMPT, get_reply_prefix
from treeshot.text.control_tokens import escape_control_tokens
from treeshot.types import Prompt, Turn

_MAX_CHARACTERS_PER_TOKEN = 32
"""Far above the mean of any real text, so that an oversized prompt is rejected without tokenising it."""


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """An image and the range `[start, end)` of its placeholder tokens."""

    image: Image
    start: int
    end: int
    grid: Any
    """Patch counts in time, height and width, for models with multi-axis position ids."""


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: list[int]
    images: list[ImageSpan]

    def get_cache_keys(self) -> list[Hashable]:
        """Return one prefix cache key per token. All images share a token id, so they are keyed by digest."""
        keys: list[Hashable] = list(self.ids)
        for span in self.images:
            keys[span.start : span.end] = [(span.image.digest, span.image.size)] * (span.end - span.start)
        return keys


class ChatEncoder:
    def __init__(self, processor: Any, context_length: int) -> None:
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self.context_length = context_length
        added_tokens = self._tokenizer.get_added_vocab()
        self._control_token_pattern = re.compile(
            "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in added_tokens)
        )
        self._layouts: LRUCache[tuple[int, int], tuple[str, Any]] = LRUCache(4096)
        self._reply_prefix = get_reply_prefix(
            self._render_prompt(PROBE_PROMPT), self._render_prompt(PROBE_CONVERSATION)
        )

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        """Tokenise `prompt`. Raise ModelError if it leaves no capacity in the context for a reply."""
        images = [image for turn in prompt for image in turn.images]
        self.check_length(sum(len(turn.text) for turn in prompt) // _MAX_CHARACTERS_PER_TOKEN + len(images))
        layouts = [self._get_image_layout(image.size) for image in images]
        marker = self._processor.image_token
        leading_text, *following_texts = self._render_prompt(prompt).split(marker)
        if len(following_texts) != len(images):
            raise ModelError(
                "the embedded model's chat template does not support images in that message role"
            )
        ids = self._tokenize(
            leading_text
            + "".join(
                placeholder + text for (placeholder, _), text in zip(layouts, following_texts, strict=True)
            )
        )
        self.check_length(len(ids) + 1)
        spans = []
        end = 0
        for image, (placeholder, grid) in zip(images, layouts, strict=True):
            start = ids.index(self._processor.image_token_id, end)
            end = start + placeholder.count(marker)
            spans.append(ImageSpan(image, start, end, grid))
        return EncodedPrompt(ids, spans)

    def encode_reply(self, text: str) -> list[int]:
        """Tokenise `text`, including the prefix that the template puts before a reply, such as a space."""
        self.check_length(len(text) // _MAX_CHARACTERS_PER_TOKEN)
        return self._tokenize(self._reply_prefix + self._escape_text(text)) if text else []

    def check_length(self, token_count: int) -> None:
        if token_count > self.context_length:
            raise ModelError(
                f"the prompt needs at least {token_count:,} tokens,"
                f" but the embedded model's context length is {self.context_length:,}"
            )

    def decode(self, ids: Sequence[int], *, keep_control_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=not keep_control_tokens, clean_up_tokenization_spaces=False
            )
        )

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _render_prompt(self, prompt: Prompt) -> str:
        messages = [{"role": turn.role, "content": self._build_content(turn)} for turn in prompt]
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=True))

    def _build_content(self, turn: Turn) -> list[dict[str, str]]:
        if not turn.images:
            return [{"type": "text", "text": self._escape_text(turn.text)}]
        return [
            {"type": "text", "text": self._escape_text(part)} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts
        ]

    def _escape_text(self, text: str) -> str:
        """Escape control tokens and replace unpaired surrogates, so that `text` is tokenised literally."""
        return self._control_token_pattern.sub(
            r"\g<0> ", escape_control_tokens(text.encode(errors="replace").decode())
        )

    def _get_image_layout(self, size: tuple[int, int]) -> tuple[str, Any]:
        """Return the placeholder text and patch grid of an image. Both depend only on `size`."""
        if size not in self._layouts:
            try:
                inputs, [placeholder] = self._processor._process_images(
                    [PIL.Image.new("RGB", size)],
                    return_tensors="pt",
                    **getattr(self._processor, "images_kwargs", {}),
                )
            except ValueError as error:
                raise ModelError(
                    f"the embedded model cannot process a {size[0]}×{size[1]} image: {error}"
                ) from None
            self._layouts[size] = placeholder, inputs.get("image_grid_thw")
        return self._layouts[size]
