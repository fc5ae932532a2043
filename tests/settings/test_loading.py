import pytest

from treeshot.errors import BadInput
from treeshot.settings import load_settings


def test_load_with_all_layers_prefers_flags_then_variables_then_file(tmp_path, monkeypatch):
    file = tmp_path / "treeshot.toml"
    file.write_text("port = 1\nshots = 1\nseed = 1\n[rcts]\nrollouts = 1\nchildren = 1\n")
    for name in ("PORT", "SHOTS", "RCTS__ROLLOUTS"):
        monkeypatch.setenv(f"TREESHOT_{name}", "2")
    settings = load_settings(file, port=3, shots=None)
    assert (settings.port, settings.shots, settings.seed) == (3, 2, 1)
    assert (settings.rcts.rollouts, settings.rcts.children) == (2, 1)


@pytest.mark.parametrize(
    ("text", "cause"), [("prot = 1", "prot"), ("[rcts]\nalpha = 2", "rcts.alpha"), ("=", "line 1")]
)
def test_load_with_invalid_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(BadInput, match=cause):
        load_settings(tmp_path / "t.toml")
