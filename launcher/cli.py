"""The command line, and the exit status. Help and config errors must stay quick, so torch is not imported here."""

import argparse
import atexit
import gc
import itertools
from collections.abc import Sequence
from typing import NoReturn

from rich.console import Console

import experiments
from arealite.config import browser, load, sweep
from arealite.config.cluster_rules import idle_in_cluster
from arealite.config.notices import changed_but_idle
from arealite.errors import InputError
from arealite.runtime.signals import run_command
from arealite.telemetry.console import complain, say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def launch(argv: Sequence[str], mode: str | None = None) -> int:
    """`mode` is that of the module that was run."""
    return run_command(lambda: _launch(argv, mode))


def _launch(argv: Sequence[str], mode: str | None) -> None:
    arguments = _parse(argv)
    settings = [setting for path in arguments.config for setting in load.read_layered(load.locate_file(path))]
    settings += [load.Setting("mode", mode)] if mode else []
    settings += map(load.read_override, arguments.overrides)
    experiment, settings = experiments.choose(settings)
    if arguments.help == "":
        return browser.show_overview(Console(), experiment.Config)
    if arguments.help:
        return browser.show_topic(Console(), experiment.Config, arguments.help)

    settings += load.cluster_settings(settings)
    trials, base = sweep.expand(experiment.Config, settings), experiments.base_settings(experiment, settings)
    configs = [load.build(experiment.Config, [*base, *trial]) for trial in trials]
    for config in configs:
        experiment.check(config)
    if inert := sorted({setting.key for setting in settings if setting.is_inert}):
        complain(f"Note: these keys are accepted for AReaL's sake, and have no effect: {', '.join(inert)}.")
    notices = (experiment.notices(config) + changed_but_idle(config, idle_in_cluster(config)) for config in configs)
    for notice in dict.fromkeys(itertools.chain.from_iterable(notices)):
        complain(f"Note: {notice}")
    if arguments.print_config:
        return say("---\n".join(map(load.to_yaml, configs)).removesuffix("\n"))
    if base:
        say("No dataset.path is given, so this is the quickstart: configs/quickstart.yaml lies under your settings.")

    say("Checking the data and the model.")
    gc.set_threshold(100_000)  # the imports that follow make many objects, all lasting
    from launcher.trials import run_trials

    atexit.register(gc.freeze)  # collecting them at the exit would take most of a second
    run_trials(configs, experiment.ROLES, arguments.dry_run)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("-h", "--help", nargs="?", const="")
    only_look = parser.add_mutually_exclusive_group()
    only_look.add_argument("--dry-run", action="store_true")
    only_look.add_argument("--print-config", action="store_true")
    arguments = parser.parse_intermixed_args(argv)
    if "=" in (arguments.help or ""):  # `--help experiment=ppo_math` names no topic
        arguments.overrides.append(arguments.help)
        arguments.help = ""
    return arguments
