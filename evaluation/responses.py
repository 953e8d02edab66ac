"""Grading a file of responses with the math grader, with no model."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from arealite.config import load
from arealite.config.rl import RLConfig
from arealite.data.columns import ANSWER_KEYS, find, read, read_present, require
from arealite.data.problems import Problem, read_golds
from arealite.data.readers import read_rows
from arealite.data.sources import locate
from arealite.errors import InputError
from arealite.messages import Grade
from arealite.rewards.parts import Answer, Part
from arealite.rewards.scorer import Scorer
from arealite.runtime.identity import import_path
from arealite.runtime.tasks import all_of, run_until_stopped
from arealite.scores.results import RESULTS, Result, describe, refuse_failures, write_results
from arealite.telemetry.console import say

_AT_ONCE = 256
_TRUTH = {"true": True, "1": True, "false": False, "0": False, "none": False, "": False}

Case = tuple[Problem, Answer]


def grade_file(name: str, out: Path, settings: Sequence[load.Setting]) -> None:
    config, paths = load.build(RLConfig, settings), locate(name, "responses", "test")
    if (out / "runs").exists() or any(path.resolve() == (out / RESULTS).resolve() for path in paths):
        raise InputError(
            f"out={out}: its results would be replaced, and could not be made again. Choose another folder."
        )
    cases = _read(name, paths)
    os.environ.update(import_path())
    grades = run_until_stopped(_grade(config, cases))
    results = list(_results(cases, grades))
    try:
        summary = write_results(out, results)
    except OSError as error:
        raise InputError(f"out={out}: {error}") from None
    say("\n".join([*describe(summary), f"The results are in {out}"]))
    refuse_failures(summary, results)


def _results(cases: Sequence[Case], grades: Sequence[Grade]) -> Iterator[Result]:
    """Rows with one query id and one gold are samples of one problem."""
    indexes: dict[tuple[str | int, str], int] = {}
    samples: Counter[int] = Counter()
    for (problem, answer), grade in zip(cases, grades, strict=True):
        index = indexes.setdefault((problem.query_id, problem.digest), len(indexes))
        about = {"data": "responses", "index": index, "query_id": problem.query_id, "problem": problem.digest}
        yield Result.of(grade, sample=samples[index], truncated=answer.truncated, response=answer.text, **about)
        samples[index] += 1


def _read(name: str, paths: Sequence[Path]) -> list[Case]:
    cases: list[Case] = []
    for source, number, fields, _ in itertools.chain(*(read_rows(path, name, "responses") for path in paths)):
        try:
            cases.append(_case(fields, len(cases)))
        except ValueError as error:
            raise source.error(number, str(error)) from None
    if not cases:
        raise InputError(f"responses={name}: the file has no rows.")
    return cases


def _case(fields: dict[str, Any], index: int) -> Case:
    response = read_present(fields, require(fields, ["response", "completion"], "a column of that name"))
    column = require(fields, ANSWER_KEYS, "a column of that name")
    truncated = _TRUTH.get(str(read(fields, path)).lower()) if (path := find(fields, ["truncated"])) else False
    if not isinstance(response, str) or truncated is None:
        raise ValueError("'response' must be text, and 'truncated' true or false.")
    golds = read_golds(read(fields, column), column[-1], strict=True)
    "".join([response, *golds]).encode()
    own = fields.get("query_id")
    return Problem(
        own if (isinstance(own, str) and own.isprintable()) or type(own) is int else index, "", {}, golds=golds
    ), Answer(response, truncated)


async def _grade(config: RLConfig, cases: Sequence[Case]) -> list[Grade]:
    scorer, grades = await Scorer.start(config, [Part("verifier", "verifier")]), list[Grade]()
    for start in range(0, len(cases), _AT_ONCE):
        graded = await all_of(scorer.grade(problem, [answer]) for problem, answer in cases[start : start + _AT_ONCE])
        grades += itertools.chain(*graded)
    await scorer.close()
    return grades
