import json
import subprocess
import sys

import pytest


@pytest.mark.model
def test_demo_real_model_and_proxy_improves_accuracy(tmp_path):
    command = [sys.executable, "-m", "treeshot", "demo", "--queries", "4", "--json", "--data-dir", tmp_path]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=tmp_path).stdout)
    assert result["right_with"] >= 3
    assert result["right_with"] > result["right_without"]
    assert all(
        trial["with_treeshot"]["shots"] and not trial["without"]["shots"] for trial in result["trials"]
    )
