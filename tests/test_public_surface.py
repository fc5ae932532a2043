"""Every public name and stored value in `public_surface.json` still exists. Additions are allowed.

To pin additions, run `python -P tests/collect_public_surface.py`.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED_SURFACE = json.loads(Path(__file__).with_name("public_surface.json").read_text())


@pytest.fixture(scope="module")
def actual_surface(tmp_path_factory):
    """The collector needs a process of its own: it replaces the encoder and handles signals."""
    output_path = tmp_path_factory.mktemp("surface") / "actual.json"
    collector_path = Path(__file__).with_name("collect_public_surface.py")
    subprocess.run([sys.executable, "-P", collector_path, output_path], check=True)
    return json.loads(output_path.read_text())


@pytest.mark.parametrize("section", EXPECTED_SURFACE)
def test_public_surface_when_collected_contains_every_pinned_entry(section, actual_surface):
    missing_entries = sorted(set(EXPECTED_SURFACE[section]) - set(actual_surface.get(section, ())))
    assert not missing_entries, f"removed or changed in {section!r}: {missing_entries}"
