"""The root settings model, and loading it from flags, environment variables and a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, SettingsConfigDict

from treeshot.errors import BadInput
from treeshot.settings.documents import DocumentSettings
from treeshot.settings.graphs import SparqlSettings
from treeshot.settings.kbqa import KbqaSettings
from treeshot.settings.models import ModelSettings
from treeshot.settings.reasoning import ReasoningSettings
from treeshot.settings.selection import SelectionSettings
from treeshot.settings.serving import ServingSettings
from treeshot.settings.sources import SourceSettings
from treeshot.settings.storage import StorageSettings


class Settings(
    BaseSettings, StorageSettings, ModelSettings, SelectionSettings, SourceSettings, ServingSettings
):
    model_config = SettingsConfigDict(
        env_prefix="TREESHOT_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True, extra="forbid"
    )

    reasoning: ReasoningSettings = ReasoningSettings()
    documents: DocumentSettings = DocumentSettings()
    sparql: SparqlSettings = SparqlSettings()
    kbqa: KbqaSettings = KbqaSettings()


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Load the settings. `config` demessages to `TREESHOT_CONFIG`. Flags whose value is None are ignored."""
    path = config or os.environ.get("TREESHOT_CONFIG")
    try:
        file_values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read the settings in {path}: {error}") from None

    class LayeredSettings(Settings):
        @classmethod
        def settings_customise_sources(cls, settings_cls: Any, *_: Any, **__: Any) -> Any:
            flag_values = {name: value for name, value in flags.items() if value is not None}
            return (
                InitSettingsSource(cls, flag_values),
                EnvSettingsSource(cls),
                InitSettingsSource(cls, file_values),
            )

    try:
        return LayeredSettings()
    except ValidationError as error:
        messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
        raise BadInput("bad setting " + "; ".join(messages)) from None
    except ValueError as error:
        raise BadInput(f"bad setting: {error}") from None
