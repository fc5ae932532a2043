"""Directories of images grouped by label, and datasets organised into subsets and splits."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import image_resolver
from treeshot.kb_builder.readers.source import ReadOptions, RowError, Rows

# HEIC cannot be decoded. It is listed so that such images are reported instead of silently skipped.
_IMAGE_SUFFIXES = {*image_resolver.SUFFIXES.split(), ".heic"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_UNLABELLED_DIRECTORY = re.compile(
    r"(?i)(?:.*/)?(?:images|imgs?|jpegimages)(?:/(?:train|val|valid|test)\d*)?|\."
)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following symlinks and skipping hidden and OS files."""
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        resolved_parent = Path(parent).resolve()
        # Resolving each ancestor also detects cycles that span several symlinks.
        ancestors = {
            resolved_parent,
            *(path.resolve() for path in Path(parent).parents if path.is_relative_to(directory)),
        }
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and not any(ancestor.is_relative_to((resolved_parent / name).resolve()) for ancestor in ancestors)
        )
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def read_labelled_images(directory: Path, options: ReadOptions) -> Rows:
    """Yield one row per image, with the name of its parent directory as the answer."""
    if not options.question:
        raise BadInput(
            f"{directory} is a directory: specify a file of examples in it or, for images in one subdirectory "
            'per label, pass a question, as in --question "What is this?"'
        )
    for path in walk_files(directory):
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            location = path.relative_to(directory).as_posix()
            if _UNLABELLED_DIRECTORY.fullmatch(path.parent.relative_to(directory).as_posix()):
                yield RowError(
                    location,
                    "the image is not in a label directory; if a file contains the labels, import that file",
                )
            else:
                yield location, {"image": path, "answer": path.parent.name, "file": location}


def select_split_directory(directory: Path, options: ReadOptions) -> Path:
    """Return the selected split's subdirectory, or `directory` if it has no splits such as train and test."""
    subdirectory_names = {
        path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    }
    splits = {name for name in subdirectory_names if name.lower() in _SPLIT_NAMES}
    if options.split in subdirectory_names or len(splits) > 1 or (splits and splits == subdirectory_names):
        return directory / _select_option("split", subdirectory_names, options.split, "train")
    return directory


def select_shards(names: Iterable[str], options: ReadOptions) -> list[str]:
    """Return the Parquet files in `names` that belong to the selected subset and split."""
    parts = {name: _parse_shard_path(PurePosixPath(name)) for name in names}
    subset = _select_option("subset", {part[0] for part in parts.values()}, options.subset, "default")
    split = _select_option(
        "split", {part[1] for part in parts.values() if part[0] == subset}, options.split, "train"
    )
    return sorted(name for name, part in parts.items() if part == (subset, split))


def _parse_shard_path(path: PurePosixPath) -> tuple[str, str]:
    """Parse data/train-00000-of-00002.parquet, subset/train-00000.parquet or subset/train/0000.parquet."""
    subdirectories = [name for name in path.parts[:-1] if name != "data"]
    split = re.sub(r"(?:^|[-_.])(?:\d{5}-.*|\d+(?:-of-\d+.*)?)$", "", path.stem)
    if subdirectories and (not split or subdirectories[-1] in _SPLIT_NAMES):
        split = subdirectories.pop().removeprefix("partial-")
    return "/".join(subdirectories) or "default", split or "train"


def _select_option(option_name: str, available: set[str], requested: str | None, default: str) -> str:
    if not requested and len(available) == 1:
        return next(iter(available))
    for name in available:
        if name.lower() == (requested or default).lower():
            return name
    problem = f"there is no {option_name} {requested!r}" if requested else f"there are several {option_name}s"
    raise BadInput(f"{problem}; choose with --{option_name}: {', '.join(sorted(available))}")
