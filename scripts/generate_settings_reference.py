"""Generate docs/reference/settings.md from the docstrings in treeshot/settings.

Run it after changing a setting: `python scripts/generate_settings_reference.py`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeIs, get_args, get_origin

from pydantic import HttpUrl, IPvAnyNetwork, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from treeshot.settings import Settings
from treeshot.settings.section import SettingsSection

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "reference" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- Generated from treeshot/settings by scripts/generate_settings_reference.py. Do not edit. -->

A flag overrides an environment variable, which overrides the TOML file that `--config` or `TREESHOT_CONFIG` names.
For `sources`, `rerank`, `shots` and `shot_format`, a request's header overrides all three, and the collection's
defaults, which `treeshot tune` and `treeshot defaults` store, apply last.

```toml
target = "http://localhost:30000/v1"   # or --target, or TREESHOT_TARGET
sources = ["examples", "vector"]       # or --sources examples,vector

[rcts]
rollouts = 5                           # or TREESHOT_RCTS__ROLLOUTS
```

- Every setting has an environment variable: `TREESHOT_` and its name in upper case, with `__` after a section's name.
  Write a list or table as JSON. An empty variable is ignored.
- `treeshot COMMAND --help` lists the settings that have a flag.
- An unknown key in the TOML file is an error.
"""
TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    Path: "path",
    HttpUrl: "URL",
    SecretStr: "secret",
    IPvAnyNetwork: "network",
}
BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def render_page() -> str:
    """Render the top-level settings, grouped by the base class that defines them, and then the sections."""
    groups = [base for base in Settings.__bases__ if issubclass(base, SettingsSection)]
    blocks = [
        f"## {format_docstring(group).rstrip('.')}\n\n{table}"
        for group in groups
        if (table := render_table(group))
    ]
    blocks += [
        f"## `{header}`\n\n{format_docstring(section)}\n\n{render_table(section)}"
        for header, section in iterate_sections(Settings)
    ]
    return "\n".join([INTRODUCTION, *blocks])


def iterate_sections(
    model: type[SettingsSection], prefix: str = ""
) -> Iterator[tuple[str, type[SettingsSection]]]:
    """Yield the TOML table header and the model of every section nested in `model`."""
    for name, field in sorted(model.model_fields.items()):
        path = prefix + name
        headers = {None: f"[{path}]", tuple: f"[[{path}]]", dict: f"[{path}.NAME]"}
        for section in filter(is_section, [field.annotation, *get_args(field.annotation)]):
            yield headers[get_origin(field.annotation)], section
            yield from iterate_sections(section, f"{path}.")


def is_section(annotation: Any) -> TypeIs[type[SettingsSection]]:
    return isinstance(annotation, type) and issubclass(annotation, SettingsSection)


def render_table(model: type[SettingsSection]) -> str:
    """Return an empty string if `model` has only nested sections."""
    rows = [
        f"| `{name}` | {format_type(field.annotation)}{format_bounds(field)} | {format_default(field)} "
        f"| {format_description(name, field)} |\n"
        for name, field in model.model_fields.items()
        if not is_section(field.annotation)
    ]
    return "| setting | type | default | description |\n|---|---|---|---|\n" + "".join(rows) if rows else ""


def format_docstring(model: type[SettingsSection]) -> str:
    return " ".join((model.__doc__ or "").split())


def format_description(name: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"setting {name!r} has no description: add a docstring below its definition")
    return " ".join(field.description.split()).replace("|", r"\|")


def format_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return format_type(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is UnionType:
        return " or ".join(format_type(member) for member in arguments if member is not NoneType)
    if origin is tuple:
        return f"list of {format_type(arguments[0])}"
    if origin is dict:
        return f"table of {format_type(arguments[1])}"
    return "table" if is_section(annotation) else TYPE_NAMES[annotation]


def format_bounds(field: FieldInfo) -> str:
    return "".join(
        f", {symbol} {getattr(constraint, bound)}"
        for bound, symbol in BOUND_SYMBOLS.items()
        for constraint in field.metadata
        if hasattr(constraint, bound)
    )


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None:
        return "unset"
    if isinstance(default, Path):
        return "by platform"
    return f"`{json.dumps(to_jsonable_python(default))}`"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
