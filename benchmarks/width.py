"""Each feature from its command to its exit, at a usual size and at ten times that: seconds and peak memory."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from arealite.telemetry.records import RecordReader
from benchmarks.launch import AREALITE, COIN, MODEL, family_memory, hardware, launch_command

_STEPS = 2
_EVALUATION = [sys.executable, "-m", "evaluation"]


class Case(NamedTuple):
    unit: str
    usual: int
    command: Callable[[Path, int], list[str]]
    """Prepares the inputs of a size in a folder."""


def sums(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        a, b = divmod(number, 997)
        yield {"prompt": f"What is {a + 3} + {b}?", "answer": str(a + 3 + b)}


def saved(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def training(*settings: str) -> Callable[[Path, int], list[str]]:
    def command(folder: Path, prompts: int) -> list[str]:
        data = saved(folder / "sums.jsonl", sums(100))
        sizes = [f"dataset.train_bs_n_seqs={prompts}", f"exp_ctrl.total_train_steps={_STEPS}"]
        common = [f"actor.path={MODEL}", f"dataset.path={data}", "ppo.gen.max_new_tokens=24", "actor.optimizer.lr=1e-6"]
        return launch_command(folder, "t", *common, *sizes, *settings)

    return command


def loading(folder: Path, rows: int) -> list[str]:
    data = saved(folder / "sums.jsonl", sums(rows))
    return launch_command(folder, "t", f"actor.path={MODEL}", f"dataset.path={data}", "--dry-run")


def grading(folder: Path, rows: int) -> list[str]:
    """A third are wrong, and a third need algebra."""
    forms = itertools.cycle([r"It is \boxed{%s}.", r"It is \boxed{%s1}.", r"So \boxed{\frac{%s0}{10}}."])
    answers = ({"response": next(forms) % row["answer"], "answer": row["answer"]} for row in sums(rows))
    return [*_EVALUATION, f"responses={saved(folder / 'responses.jsonl', answers)}", f"out={folder / 'out'}"]


def evaluation(folder: Path, rows: int) -> list[str]:
    data = saved(folder / "sums.jsonl", sums(rows))
    return [*_EVALUATION, f"model={MODEL}", f"data={data}", f"out={folder / 'out'}", "max_new_tokens=24"]


def supervised(folder: Path, batch: int) -> list[str]:
    rows = (row | {"answer": f"Adding the two numbers gives {row['answer']}."} for row in sums(_STEPS * batch))
    data = saved(folder / "sums.jsonl", rows)
    settings = [f"model.path={MODEL}", f"dataset.train_path={data}", f"dataset.train_bs_n_seqs={batch}"]
    return [sys.executable, "-m", "launcher.local", "experiment=sft", f"cluster.fileroot={folder}", *settings]


def resuming(folder: Path, prompts: int) -> list[str]:
    """One more step of a run that has had one."""
    command = training(COIN)(folder, prompts)
    subprocess.run([*command, "exp_ctrl.total_train_steps=1"], stdout=sys.stderr, check=True)
    return command


def report(folder: Path, steps: int) -> list[str]:
    """A real run's records, repeated."""
    subprocess.run(training(COIN)(folder, 1), stdout=sys.stderr, check=True)
    run = folder / "ppo_math" / "t"
    for path in (run / "metrics.jsonl", run / "samples.jsonl"):
        rows = itertools.cycle(RecordReader(path).read_new())
        saved(path, (next(rows) | {"step": step + 1} for step in range(steps)))
    return [*AREALITE, "report", str(run)]


CASES = {
    "help": Case("", 0, lambda folder, _: launch_command(folder, "t", "--help")),
    "loading": Case("rows", 100_000, loading),
    "grading": Case("responses", 1000, grading),
    "evaluation": Case("problems", 64, evaluation),
    "sft": Case("examples a step", 16, supervised),
    "ppo": Case("prompts a step", 2, training(COIN)),
    "critic": Case("prompts a step", 2, training(COIN, "ppo.disable_value=false")),
    "lora": Case("prompts a step", 2, training(COIN, "actor.lora.rank=16")),
    "fsdp": Case("prompts a step", 2, training(COIN, "actor.backend=fsdp")),
    "turns": Case("prompts a step", 2, training("workflow.fn=benchmarks.turns:turns")),
    "resume": Case("prompts a step", 2, resuming),
    "report": Case("steps", 1000, report),
}


def measure(case: Case, size: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        command, peak = case.command(Path(scratch), size), 0
        started = looked = time.perf_counter()
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None:
                if time.perf_counter() >= looked:  # a look takes a while, so they grow rarer
                    peak = max(peak, family_memory(process.pid))
                    looked = time.perf_counter() + min(1, (time.perf_counter() - started) / 4)
                time.sleep(0.01)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(f"This failed: {' '.join(command)}")
        steps = [row for path in Path(scratch).glob("*/*/metrics.jsonl") for row in RecordReader(path).read_new()]
    last = f"{steps[-1]['seconds']:.1f}" if len(steps) == _STEPS else ""
    return f"{seconds:.1f} | {last} | {peak / 1e9:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    print(f"{MODEL} on {hardware()}\n| Case | Size | Seconds | Last step | PSS, GB | And each at ten times the size")
    for name in names:
        case = CASES[name]
        figures = [measure(case, size) for size in dict.fromkeys([case.usual, 10 * case.usual])]
        print(f"| {name} | {f'{case.usual:,} {case.unit}' if case.usual else ''} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
