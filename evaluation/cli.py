"""The command line. Scoring a model is the experiment `math_code_eval`, which this process turns into."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from arealite.config import load
from arealite.config.options import user_path
from arealite.errors import InputError
from arealite.runtime.identity import import_path
from arealite.runtime.signals import run_command
from arealite.telemetry.console import say

_USAGE = """\
python -m evaluation model=PATH data=FILE[,FILE] out=DIR [n=1 temperature=0 max_new_tokens=N limit=N]
python -m evaluation responses=FILE out=DIR     grade rows of {response, answer, truncated?}
python -m evaluation compare=DIR,DIR [out=DIR]  the paired difference of two evaluations

data also takes gsm8k, math_500, aime24, aime25, amc23 and olympiadbench. With n above 1, the temperature is 1 unless
you give it. The same command goes on from where it was stopped. --config FILE, --dry-run and any option of
`python -m launcher.local experiment=math_code_eval --help` work too, such as mode=slurm or reward.fn."""
_SHORT = {
    "model": "actor.path",
    "data": "dataset.valid_paths",
    "n": "group_size",
    "limit": "validation.limit",
    **{name: f"gen_config.{name}" for name in ("temperature", "max_new_tokens", "top_p", "top_k")},
}


def evaluate(argv: Sequence[str]) -> int:
    return run_command(lambda: _evaluate(argv))


def _evaluate(argv: Sequence[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        return say(_USAGE)
    given = {key: value for key, equals, value in (word.partition("=") for word in argv) if equals}
    if "compare" in given:
        from evaluation.compare import compare

        _refuse_others(argv, "compare", "out")
        return compare(given["compare"].split(","), user_path(given["out"]) if given.get("out") else None)
    if not given.get("out"):
        raise InputError("out is required: the folder for results.jsonl and summary.json. See --help.")
    if "responses" in given:
        from evaluation.responses import grade_file

        _refuse_others(argv, "responses", "out", "reward.timeout", "reward.memory_mb", "reward.n_workers")
        settings = [load.read_override(word) for word in argv if word.startswith("reward.")]
        return grade_file(given["responses"], user_path(given["out"]), settings)
    command = [sys.executable, "-P", "-m", "launcher", *launcher_arguments(argv, given, user_path(given["out"]))]
    os.execve(sys.executable, command, os.environ | import_path())


def launcher_arguments(argv: Sequence[str], given: dict[str, str], out: Path) -> list[str]:
    has_config = any(word.startswith("--config") for word in argv)
    for key in () if has_config else ("model", "data"):
        if not (given.get(key) or given.get(_SHORT[key])):
            raise InputError(f"{key} is required. See --help.")
    ours = ["experiment=math_code_eval", f"cluster.fileroot={out}", "experiment_name=runs", "trial_name=evaluation"]
    if "n" in given or not has_config:
        ours.append(f"gen_config.temperature={int(given.get('n', given.get('group_size', '1')) != '1')}")
    pairs = (word.partition("=") for word in argv)
    return ours + [_SHORT.get(key, key) + equals + value if equals else key for key, equals, value in pairs]


def _refuse_others(argv: Sequence[str], *keys: str) -> None:
    for word in argv:
        if word.partition("=")[0] not in keys:
            raise InputError(f"{word}: with {keys[0]}, the options are {', '.join(keys[1:])}.")
