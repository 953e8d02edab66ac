"""Rewards through the real pool of processes."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import psutil
import pytest
from runs import TESTS, config_of
from test_sandbox import isolation  # noqa: F401

from arealite.errors import InputError
from arealite.messages import Grade
from arealite.rewards.custom import UserReward
from arealite.rewards.parts import Answer
from arealite.rewards.scorer import Scorer
from arealite.rewards.verifier import is_well_formed
from launcher.task import load_task

FUNCTIONS = TESTS / "reward_functions.py"
TOWER = r"\boxed{9^{9^{9^{9}}}}"
VERL = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "2 + 3?"}],
    "reward_model": {"ground_truth": "5"},
    "extra_info": {"index": 7},
    "level": 2,
    "value": 0.25,
}


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent))
    monkeypatch.chdir(tmp_path)


def task_of(settings, rows=(VERL,)):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    config = config_of(
        [
            "actor.path=m",
            "dataset.path=rows.jsonl",
            "reward.n_workers=1",
            *settings.replace("@", f"{FUNCTIONS}:").split(),
        ]
    )
    return config, load_task(config, asks_servers=True)


@contextlib.asynccontextmanager
async def grading(settings="", rows=(VERL,)):
    config, task = task_of(settings, rows)
    scorer = await Scorer.start(config, task.rewards)

    async def grade(*texts, row=0):
        answers = [Answer(text, False, [1] * len(text)) for text in texts]
        return await scorer.grade(task.training.problem(row), answers, (4, 9, 0))

    grade.scorer = scorer
    try:
        yield grade
    finally:
        await scorer.close()


def scores(grades):
    return [grade.score for grade in grades]


async def test_math_and_code_in_one_file(isolation):  # noqa: F811
    code = {"prompt": "Double it.", "task": "code", "input_output": json.dumps({"inputs": ["4"], "outputs": ["8"]})}
    programs = [
        f"```python\n{body}\n```"
        for body in ("while True: pass  # for ever", "print(2 * int(input()))", "print(3 * int(input()))")
    ]
    async with grading("check_xml_format=true sandbox.timeout=2", [code, {"prompt": "?", "answer": "0.5"}]) as grade:
        assert scores(await grade(*programs)) == [-1, 1, -1]
        texts = [
            r"\boxed{\frac{1}{2}}",
            r"\boxed{2}",
            "hm</think>\n<answer>2</answer>",
            r"\boxed{\sqrt{4}}",
            "I give up",
        ]
        grades = await grade(*texts, row=1)
        assert scores(grades) == [1, -1, -0.8, -1, -1]
        assert [one.answer for one in await grade.scorer.spell_alike(grades)][1:4] == ["2"] * 3


def test_the_xml_format():
    assert is_well_formed(" <think>a</think>\n<answer>b</answer>\n") and is_well_formed("a</think><answer>b</answer>")
    for text in (
        "x<think></think><answer></answer>",
        "a</think>x<answer></answer>",
        "a</think><answer></answer>x",
        "<answer></answer>",
        "</think><answer><answer></answer>",
    ):
        assert not is_well_formed(text)


async def test_more_stuck_answers_than_processes_leave_the_pool_whole():
    before = set(psutil.Process().children())
    async with grading("reward.timeout=1.5 reward.n_workers=2", [{"prompt": "?", "answer": r"\sqrt{25}"}]) as grade:
        grades = await grade(TOWER, r"\boxed{5}", TOWER, TOWER, r"\boxed{5}")
        assert scores(grades) == [-1, 1, -1, -1, 1] and [one.over_limit for one in grades] == [1, 0, 1, 1, 0]
        workers = set(psutil.Process().children()) - before
        assert len(workers) == 2 and all(worker.cpu_percent(0.3) < 20 for worker in workers)


async def test_a_failure_is_an_error_and_never_a_score():
    expected = {
        "raise": "ZeroDivisionError",
        "nan": "finite number",
        "none": "finite number",
        "text": "finite number",
        "hang": "reward.timeout",
        "grow": "reward.memory_mb",
        "exit": "no API key",
        "die": "died",
    }
    async with grading("reward.fn=@obedient reward.timeout=1.5 reward.memory_mb=64") as grade:
        for action, message in expected.items():
            failed, fine = await grade(action, "row")
            assert failed.score is None and message in failed.error and fine.score == 0.25


async def test_an_error_in_the_verifier_is_not_a_wrong_answer():
    config, task = task_of("")
    pool = SimpleNamespace(do=lambda *_: asyncio.sleep(0, Grade(None, "RecursionError()")))
    (grade,) = await Scorer(config, task.rewards, pool, None).grade(task.training.problem(0), [Answer("5")])
    assert (grade.score, grade.error) == (None, "RecursionError()")


async def test_a_module_in_the_working_directory_with_extra_keys(tmp_path):
    (tmp_path / "own_rewards.py").write_text(FUNCTIONS.read_text())
    async with grading("reward.fn=own_rewards:digits") as grade:
        (result,) = await grade("a1\n2é")
    assert (result.score, result.extras, result.success) == (0.25, {"length": 5}, True)


@pytest.mark.parametrize(
    "body",
    [
        "queue = m.Queue(); m.Process(target=lambda: queue.put(3)).start(); return queue.get()",
        "m.set_start_method('fork'); return 3",
        "return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 3))",
    ],
    ids=["closure in a process", "set_start_method", "implicit event loop"],
)
async def test_a_function_can_use_fork_and_the_implicit_event_loop(body, tmp_path):
    (tmp_path / "defaults.py").write_text(f"import asyncio, multiprocessing as m\ndef score(response, row): {body}")
    async with grading("reward.fn=defaults.py:score") as grade:
        assert scores(await grade("")) == [3]


def test_a_users_module_in_a_package_named_like_ours(tmp_path):
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments" / "mine.py").write_text("def score(response, row): return 3")
    assert UserReward("experiments.mine:score", {}).file == tmp_path / "experiments" / "mine.py"


async def test_async_functions_keep_their_event_loop_and_overlap_within_a_group():
    async with grading("reward.fn=@asynchronous,@waits_for_its_group") as grade:
        assert scores(await grade("1", "0", "2")) == [3.5, None, 3] and scores(await grade("4")) == [2.75]


async def test_verls_functions_run_unchanged_and_are_added_up_with_weights():
    settings = "reward.fn=[@verl_style,@verl_scorer,@verl_batch,verifier] reward.weights=1,10,100,0.5"
    async with grading(f"{settings} reward.kwargs.method=loose reward.kwargs.bonus=0.25") as grade:
        right, near, wrong = await grade("5", "55", "6")
    assert scores([right, near, wrong]) == [1 + 10 + 125 + 0.5, 10 + 25 - 0.5, 25 - 0.5]
    assert [one.success for one in (right, near, wrong)] == [True, False, False]  # the verifier's verdict
    assert right.extras["verl_style/index"] == right.extras["verl_batch/index"] == 7 and near.extras["verl_scorer"] == 1


async def test_trls_functions_run_unchanged_on_chats_and_on_text():
    async with grading("reward.fn=@trl_chat") as grade:
        first, second = await grade("abc", "")
    assert (first.score, first.extras, second.score) == (6, {"step": 4}, None) and "None" in second.error
    async with grading("reward.fn=@trl_chat,@coin") as grade:
        assert scores(await grade("")) == [0]  # the first does not apply
    async with grading("reward.fn=@trl_async", [{"question": "a cat"}]) as grade:
        assert scores(await grade("cat", "dog")) == [1, 0]
    async with grading("reward.fn=@trl_style") as grade:
        assert "1 values for 2 responses" in (await grade("a", "b"))[1].error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"reward.fn={FUNCTIONS}", "file.py:name"),
        ("reward.fn=absent.py:score", "no such file"),
        ("reward.fn=absent_module:score", "ModuleNotFoundError"),
        ("reward.fn=@absent", "no function absent"),
        ("reward.fn=@needs_a_column", "missing a required argument: 'absent'"),
        ("reward.fn=@coin reward.kwargs.x=1", "reward.kwargs.x"),
        ("reward.fn=@coin dataset.answer_key=level", "dataset.answer_key"),
        ("reward.fn=@coin reward.weights=1,2", "2 weights for 1"),
        ("reward.fn=judge", "judge.urls"),
        ("workflow.fn=@coin", "async"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        task_of(settings)
