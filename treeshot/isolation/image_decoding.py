"""Decode a request's images. These functions run in a worker process."""

import re
import sys
from urllib.parse import unquote, unquote_to_bytes

import msgspec
import PIL.Image
from PIL import AvifImagePlugin

from treeshot.errors import BadInput
from treeshot.images import Image, normalise
from treeshot.isolation.worker_processes import require_memory

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,20}):", re.IGNORECASE)
_BASE64_REPLACEMENTS = {"-": "+", "_": "/", " ": "", "\t": "", "\r": "", "\n": ""}
_DATA_URL = re.compile(rb'"(data:image\\?/\w+;base64,)([A-Za-z0-9+/=\\]+)(?<!\\)"')


def is_link(source: str) -> bool:
    return _get_scheme(source[:1024]) in ("http", "https")


def decode_inline_source(source: str) -> bytes:
    """Decode a data URL or bare base64: either alphabet, wrapped or percent-encoded, padded or not."""
    if not source or _get_scheme(source) not in ("data", ""):
        raise BadInput("the image is neither a data URL nor an http(s) link")
    header, _, payload = source.partition(",") if _get_scheme(source) else (";base64", "", source)
    try:
        if ";base64" not in header.lower():
            return unquote_to_bytes(payload)
        payload = unquote(payload)
        for old, new in _BASE64_REPLACEMENTS.items():
            if old in payload:  # usually false, and far quicker than a pass of `replace` or `translate`
                payload = payload.replace(old, new)
        if len(payload) % 4:
            payload = payload.rstrip("=")
        return msgspec.convert(payload + "=" * (-len(payload) % 4), bytes)
    except ValueError:
        raise BadInput("the image is not valid base64") from None


def load_decoders(_: bytearray) -> None:
    PIL.Image.init()


def decode_file(content: bytearray) -> Image:
    return _normalise_bytes(bytes(content), content)


def decode_source(content: bytearray, is_json: bool) -> Image:
    """`content` is a data URL or bare base64, as a JSON string if `is_json`."""
    try:
        data = decode_inline_source(msgspec.json.decode(content, type=str) if is_json else content.decode())
    except ValueError:
        raise BadInput("the image is not valid base64") from None
    return _normalise_bytes(data, content)


def truncate_data_urls(content: bytearray) -> bytes:
    return _DATA_URL.sub(lambda url: b'"%b... (%d characters)"' % (url[1], len(url[2])), content)


def _normalise_bytes(data: bytes, content: bytearray) -> Image:
    content.clear()  # frees the input before the pixels are allocated
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # each thread's stack would count towards the memory limit
    try:
        return normalise(data, require_memory=require_memory)
    except BadInput as error:
        # libwebp and libjpeg report a failed allocation as corrupt data, so retry up to the highest tier.
        if type(error.__context__) is OSError:
            require_memory(sys.maxsize)
        raise


def _get_scheme(source: str) -> str:
    return match[1].lower() if (match := _SCHEME.match(source)) else ""
