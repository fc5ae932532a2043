"""Reading data sets by name, through the real huggingface_hub client and a mock hub on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.kb_builder.readers import ReadOptions, directories, read_examples

COMMIT = "c" * 40
READ_SCRIPT = """
import json, sys
from treeshot.errors import BadInput
from treeshot.kb_builder.readers import ReadOptions, read_examples
for name, split in json.loads(sys.argv[1]):
    try:
        result = [getattr(item, "answer", str(item)) for item in read_examples(name, ReadOptions(split=split))]
    except BadInput as error:
        result = str(error)
    print(json.dumps(result))
"""


def make_shard(answer, image=None):
    buffer = io.BytesIO()
    row = {"image": image or {"bytes": make_image()}, "question": "Which?", "answer": answer}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), buffer)
    return buffer.getvalue()


@pytest.fixture
def hub_url(image_directory):
    datasets = {
        ("team/pets", "main"): {
            "data/train-00000-of-00002.parquet": make_shard("cat"),
            "data/train-00001-of-00002.parquet": make_shard("dog"),
            "data/test-00000-of-00001.parquet": make_shard("fish"),
        },
        ("team/old", "main"): {"rows.csv": b""},
        ("team/old", "refs/convert/parquet"): {"default/train/0000.parquet": make_shard("converted")},
        ("team/paths", "main"): {"train.parquet": make_shard("local", str(image_directory / "red.png"))},
    }

    class MockHubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            body = None
            for (name, revision), files in datasets.items():
                if path == f"/api/datasets/{name}/revision/{revision}":
                    listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
                    body = json.dumps(listing).encode()
                body = files.get(path.removeprefix(f"/datasets/{name}/resolve/{COMMIT}/"), body)
            self.send_response(404 if body is None else 200)
            self.send_header(
                *(("X-Error-Code", "RepoNotFound") if body is None else ("X-Repo-Commit", COMMIT))
            )
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_read_examples_hub_name_reads_requested_split(hub_url, tmp_path):
    requests = [
        ("team/pets", None),
        ("hf:team/pets", "test"),
        ("team/pets", "dev"),
        ("team/old", None),
        ("team/paths", None),
        ("team/typo", None),
    ]
    # The client reads its settings once, on import.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    environment |= {
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", READ_SCRIPT, json.dumps(requests)], env=environment, cwd=tmp_path
    )
    train, test, no_split, converted, paths, typo = map(json.loads, output.splitlines())
    assert (train, test, converted) == (["cat", "dog"], ["fish"], ["converted"])
    assert no_split == "there is no split 'dev'; choose with --split: test, train"
    assert paths[0].startswith("train.parquet, row 1: ") and "cannot be read from here" in paths[0]
    assert typo.startswith("no such file or directory: team/typo; and the hub has no such data set")


@pytest.mark.parametrize(
    "name", ["trian.jsonl", "dta/train.jsonl", "data/trian", "a/b/c", "/no/such", "./x/y"]
)
def test_read_examples_mistyped_path_makes_no_hub_request(name, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "treeshot.kb_builder.readers.hub._download_shards", lambda *_: pytest.fail("unexpected hub request")
    )
    with pytest.raises(BadInput, match=f"^no such file or directory: {name}$"):
        list(read_examples(name))


def test_select_shards_several_subsets_requires_and_applies_subset():
    names = [
        "Art/dev-00000-of-00001.parquet",
        "Math/dev-00000-of-00001-ab12.parquet",
        "Math/test/0000.parquet",
    ]
    assert directories.select_shards(names, ReadOptions(subset="math", split="dev")) == [names[1]]
    assert directories.select_shards(names, ReadOptions(subset="Math", split="test")) == [names[2]]
    with pytest.raises(BadInput, match="--subset: Art, Math"):
        directories.select_shards(names, ReadOptions())
