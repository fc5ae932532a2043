import runpy
from pathlib import Path

import pytest

from treeshot.settings import Settings
from treeshot.settings.section import SettingsSection

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "generate_settings_reference.py"))


def test_reference_page_as_committed_matches_the_settings():
    committed = GENERATOR["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert committed == GENERATOR["render_page"](), "run scripts/generate_settings_reference.py"


def test_reference_page_for_every_setting_has_its_description():
    page = GENERATOR["render_page"]()
    schema = Settings.model_json_schema()
    for model in [schema, *schema["$defs"].values()]:
        for name, field in model["properties"].items():
            if "$ref" not in field:
                assert " ".join(field["description"].split()) in page, name


def test_render_table_with_undescribed_setting_raises():
    class UndescribedSection(SettingsSection):
        retries: int = 1

    with pytest.raises(ValueError, match="'retries' has no description"):
        GENERATOR["render_table"](UndescribedSection)
