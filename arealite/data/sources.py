"""From the name of some data to its files: a path, a file or a data set on the Hugging Face hub, or a benchmark."""

import fnmatch
import os
import re
import sys
from pathlib import Path
from typing import Any

from arealite.config.options import user_path
from arealite.data.readers import SUFFIXES
from arealite.errors import InputError

BENCHMARKS = {
    "gsm8k": "openai/gsm8k:main:test",
    "math_500": "HuggingFaceH4/MATH-500:test",
    "aime24": "HuggingFaceH4/aime_2024:train",
    "aime25": "math-ai/aime25:test",
    "amc23": "math-ai/amc23:test",
    "olympiadbench": "math-ai/olympiadbench:test",
}
_REPOSITORY = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?"
_HUB_FILE = re.compile(rf"(?P<scheme>hf-dataset://|hf://datasets/|hf://){_REPOSITORY}/(?P<file>.+)")
_HUB_SET = re.compile(rf"{_REPOSITORY}(?::(?P<first>[\w.-]+))?(?::(?P<second>[\w.-]+))?")


class Missing(InputError):
    """There is nothing of that name."""


def locate(name: str, key: str, split: str = "train") -> list[Path]:
    """`name` is the value of `key`. `split` is taken from a data set that names none."""
    path, given = user_path(name), f"{key}={name}"
    if os.path.isfile(path):
        return [path]
    if name in BENCHMARKS and split == "train":
        raise InputError(
            f"{given} is a benchmark, which is not trained on by that name. Its rows are {BENCHMARKS[name]}."
        )
    if match := _HUB_FILE.fullmatch(name):
        kind = "model" if match["scheme"] == "hf://" else "dataset"
        return _download(given, match, [match["file"]], kind) or _missing(f"{given}: the repository has no such file.")
    if os.path.isdir(path) and name not in BENCHMARKS:
        raise InputError(f"{given}: it is a folder. Name a file in it.")
    if path.suffix.lower() in SUFFIXES or not (match := _HUB_SET.fullmatch(BENCHMARKS.get(name, name))):
        return _missing(f"{given}: no such file.")
    return _hub_set(given, match, split)


def short_name(name: str) -> str:
    last = name.rpartition("/")[2]
    return re.sub(r"[^\w.-]", "_", Path(last).stem if Path(last).suffix.lower() in SUFFIXES else last)


def _hub_set(given: str, match: re.Match[str], split: str) -> list[Path]:
    """As `org/name:subset:split`, where either may be left out."""
    subsets = _declared(_download(given, match, ["README.md"]))
    subset = match["first"] if match["second"] or match["first"] in subsets else None
    split = match["second"] or (None if subset else match["first"]) or split
    if not subsets and not subset:  # the files' names then tell the splits apart
        found = _download(given, match, [f"*{split}*{suffix}" for suffix in SUFFIXES])
        found = found or (_download(given, match, [f"*{s}" for s in SUFFIXES]) if not match["first"] else [])
        if split == "train" and any(
            re.search("test|valid|dev", path.stem) and split not in path.stem for path in found
        ):
            raise InputError(f"{given}: it has only files of other splits. To train on one, name it, as in :test.")
        if len({path.suffix for path in found}) > 1 or (len(found) > 1 and split not in str(found[0])):
            raise InputError(f"{given}: it has several data files. Name one as hf-dataset://{match['repo']}/FILE.")
        return found or _missing(f"{given}: it has no data file for the split {split}.")
    subset = subset or next((name for name in subsets if name in ("default", "main") or len(subsets) == 1), None)
    if subset not in subsets:
        raise InputError(f"{given}: name one of its subsets, as {match['repo']}:SUBSET. It has {', '.join(subsets)}.")
    if split not in subsets[subset]:
        raise InputError(f"{given}: it has no split {split}. Name one of {', '.join(subsets[subset])} after a colon.")
    return _download(given, match, subsets[subset][split]) or _missing(f"{given}: the split {split} has no files.")


def _declared(cards: list[Path]) -> dict[str, dict[str, list[str]]]:
    """The file patterns of each split of each subset, from the data set's card."""
    from huggingface_hub import metadata_load

    def patterns(files: Any) -> dict[str, list[str]]:
        entries = files if isinstance(files, list) else [files]
        splits = {entry["split"]: entry["path"] for entry in entries if isinstance(entry, dict)} or {"train": entries}
        return {name: [paths] if isinstance(paths, str) else paths for name, paths in splits.items()}

    configs = (config for card in cards for config in (metadata_load(card) or {}).get("configs") or ())
    return {config["config_name"]: patterns(config["data_files"]) for config in configs if "data_files" in config}


def _download(given: str, match: re.Match[str], patterns: list[str], kind: str = "dataset") -> list[Path]:
    import huggingface_hub.utils

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                match["repo"], repo_type=kind, revision=match["revision"], allow_patterns=patterns
            )
        )
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        why = " ".join(str(error).split())
        raise InputError(f"{given}: no such file, and the Hugging Face hub did not serve it: {why:.300}") from None
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return [folder / name for name in sorted(names) if any(fnmatch.fnmatchcase(name, one) for one in patterns)]


def _missing(message: str) -> list[Path]:
    raise Missing(message)
