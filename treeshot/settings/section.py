"""The base class of all settings sections."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """The docstrings of a subclass and of its fields are published in docs/reference/settings.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
