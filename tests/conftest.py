import os

import pytest

pytest_plugins = ["tests.support.postgres", "tests.support.proxy_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TREESHOT_")]:
            patch.delenv(name)
        patch.setenv("TREESHOT_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield
