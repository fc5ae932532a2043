"""The flags for reading a source of examples, shared by `kb import` and `eval`."""

import asyncio
import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.kb_builder.readers import ExampleSource, ReadOptions
    from treeshot.settings import Settings


@dataclass(frozen=True, slots=True)
class SourceOpener:
    """Open a source with the options from the command line."""

    settings: Settings
    options: ReadOptions

    def __call__(self, source: str) -> ExampleSource:
        from treeshot.kb_builder.readers import open_source

        return open_source(source, self.options, partial(_download_image, self.settings))


def with_source_opener(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags of `_build_read_options` to `command`, and pass it a SourceOpener after its settings."""
    settings, _, *command_parameters = inspect.signature(
        command, annotation_format=Format.FORWARDREF
    ).parameters.values()
    flags = list(
        inspect.signature(_build_read_options, annotation_format=Format.FORWARDREF).parameters.values()
    )

    @wraps(command)
    def run_command(settings: Settings, **arguments: Any) -> Any:
        options = _build_read_options(**{flag.name: arguments.pop(flag.name) for flag in flags})
        return command(settings, SourceOpener(settings, options), **arguments)

    run_command.__signature__ = inspect.Signature([settings, *command_parameters, *flags])  # type: ignore[attr-defined]
    return run_command


def _build_read_options(
    column: Annotated[
        list[str] | None,
        Option("--column", metavar="FIELD=NAME", help="Read FIELD from the column NAME. Repeatable."),
    ] = None,
    question: Annotated[
        str | None, Option("--question", help="The question for rows and images that have none.")
    ] = None,
    system: Annotated[
        str, Option("--system", metavar="TEXT", help="The system prompt for rows that have none.")
    ] = "",
    schema: Annotated[
        str,
        Option(
            "--schema", metavar="FILE", help="The JSON Schema for rows that have none: a file, or JSON text."
        ),
    ] = "",
    answer_form: Annotated[
        Literal["text", "letter", "index0", "index1"] | None,
        Option("--answer-form", help="How answers refer to a choice, if the file is ambiguous."),
    ] = None,
    images: Annotated[
        Path | None, Option("--images", help="Base directory of image paths. Default: the file's directory.")
    ] = None,
    allow_no_image: Annotated[bool, Option("--allow-no-image", help="Keep rows that have no image.")] = False,
    encoding: Annotated[
        str | None, Option("--encoding", help="Encoding of a text file that is not UTF-8, such as cp1252.")
    ] = None,
    sheet: Annotated[str | None, Option("--sheet", help="Name of the workbook sheet to read.")] = None,
    split: Annotated[str | None, Option("--split", help="Data set split to read. Default: train.")] = None,
    subset: Annotated[str | None, Option("--subset", help="Data set subset to read.")] = None,
) -> ReadOptions:
    from treeshot.kb_builder.readers import ReadOptions

    column_mapping = dict(map(_parse_column_flag, column or []))
    return ReadOptions(
        column_mapping,
        question,
        answer_form,
        images,
        allow_no_image,
        encoding,
        sheet,
        split,
        subset,
        system,
        _read_schema_flag(schema),
    )


def _read_schema_flag(flag: str) -> str:
    if not flag or flag.lstrip().startswith("{"):
        return flag
    try:
        return Path(flag).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"--schema takes a JSON object or a UTF-8 file, but cannot read {flag!r}: {error}"
        ) from None


def _parse_column_flag(flag: str) -> tuple[str, str]:
    name, _, column = flag.partition("=")
    if not column:
        raise BadInput(f"--column takes FIELD=NAME, as in question=Frage, not {flag!r}")
    name = name.strip().lower()
    return {"images": "image", "solution": "reasoning", "options": "choices"}.get(name, name), column


def _download_image(settings: Settings, url: str) -> bytes:
    from treeshot.net import image_fetch

    return asyncio.run(image_fetch.fetch_image(url, settings.links))
