"""The `arealite` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from arealite.config.options import suggestion
from arealite.errors import InputError
from arealite.runtime.signals import run_command
from arealite.telemetry.console import say

_USAGE = """\
arealite run ...         train; it takes what python -m launcher.local does
arealite eval ...        score a model or a file of responses
arealite report RUN...   write one HTML page about these runs
arealite serve ...       run the embedded generation server alone
arealite doctor          check this machine, and say how to mend what is wrong

Each takes --help."""
_COMMANDS = {
    "run": ("launcher.cli", "launch"),
    "eval": ("evaluation.cli", "evaluate"),
    "report": (__name__, "report"),
    "serve": ("launcher.serve", "serve"),
    "doctor": ("launcher.doctor", "doctor"),
}


def main() -> int:
    return run_command(_dispatch_command)


def _dispatch_command() -> int:
    name, *argv = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        say(_USAGE)
        return 0
    if name not in _COMMANDS:
        raise InputError(f"There is no command '{name}'.{suggestion(name, _COMMANDS)}\n{_USAGE}")
    module, function = _COMMANDS[name]
    return int(getattr(importlib.import_module(module), function)(argv))


def report(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("arealite report", description="Write one offline HTML page about these runs.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's directory")
    parser.add_argument("-o", "--out", type=Path, help="default: report.html in the run, or here if there are several")
    arguments = parser.parse_args(argv)
    from arealite.telemetry.report.page import write_report

    roots = [Path(os.path.abspath(run)) for run in arguments.runs]
    out = arguments.out or (roots[0] if len(roots) == 1 else Path.cwd()) / "report.html"
    write_report(roots, out)
    say(str(out))
    return 0
