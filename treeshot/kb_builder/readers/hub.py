"""Download the Parquet files of a Hugging Face dataset."""

import re
from pathlib import Path

from treeshot.errors import BadInput
from treeshot.kb_builder.readers import directories
from treeshot.kb_builder.readers.source import ReadOptions

_DATASET_NAME = re.compile(r"(hf:(?://datasets/)?|https:/+huggingface\.co/datasets/)?(\w[\w.-]*/\w[\w.-]*)/?")
# The hub keeps a Parquet conversion of datasets that were published in another format.
_REVISIONS = ("main", "refs/convert/parquet")


def download_dataset(source: str, options: ReadOptions) -> list[Path]:
    """Return the local paths of the selected shards. The hub is not contacted if `source` looks like a path."""
    match = _DATASET_NAME.fullmatch(source)
    is_path_like = (
        re.search(r"(?i)\.(?:jsonl?|[ct]sv|xlsx|parquet|txt)$", source) or Path(source).parent.is_dir()
    )
    if not match or (is_path_like and not match[1]):
        raise BadInput(f"no such file or directory: {source}")

    import httpx
    from huggingface_hub import errors

    try:
        return _download_shards(match[2], options)
    except (errors.HfHubHTTPError, errors.HFValidationError, httpx.HTTPError, OSError) as error:
        if isinstance(error, errors.RepositoryNotFoundError):
            cause = "the hub has no such data set, or it needs HF_TOKEN"
        else:
            cause = f"the download from the hub failed ({str(error).strip().partition('\n')[0]})"
        raise BadInput(
            f"{source}: {cause}" if match[1] else f"no such file or directory: {source}; and {cause}"
        ) from None


def _download_shards(name: str, options: ReadOptions) -> list[Path]:
    from huggingface_hub import HfApi, errors

    api = HfApi()
    for revision in _REVISIONS:
        try:
            dataset_info = api.dataset_info(name, revision=revision, timeout=30)
        except errors.RevisionNotFoundError:
            continue
        if names := [
            file.rfilename for file in dataset_info.siblings or () if file.rfilename.endswith(".parquet")
        ]:
            return [
                Path(api.hf_hub_download(name, shard, repo_type="dataset", revision=dataset_info.sha))
                for shard in directories.select_shards(names, options)
            ]
    raise BadInput(f"the dataset {name} has no Parquet files; download it and import the local files")
