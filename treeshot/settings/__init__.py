"""Settings: flags override `TREESHOT_*` environment variables, which override the TOML file."""

from treeshot.settings.loading import Settings, load_settings

__all__ = ["Settings", "load_settings"]
