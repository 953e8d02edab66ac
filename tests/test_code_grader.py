import json

import pytest
from test_sandbox import isolation  # noqa: F401

from arealite.config.sandbox import SandboxConfig
from arealite.rewards import code as grader
from arealite.rewards.code import last_block, most_seconds, parse_tests, passes, same_text

CONFIG = SandboxConfig(timeout=30)
LONG = "print('long enough to count')"
isolated = pytest.mark.usefixtures("isolation")


def grade(code, inputs, outputs, fn_name=None, config=CONFIG):
    tests = parse_tests({"inputs": inputs, "outputs": outputs, "fn_name": fn_name})
    return passes(f"So:\n```python\n{code}\n# long enough to count\n```", tests, config)


@pytest.mark.parametrize(
    "response",
    [
        f"```python\nprint('the first attempt')\n```\n```\n{LONG}\n```\nIt prints\n```\n42\n```",
        f"Here: ```py\r\n{LONG}```",
        f"1. Run\n   ```Python3\n   {LONG}\n   ```.",
        f"a stray ```\nand more thought\n```python\n{LONG}\n```",
        f"Use ```x``` or ```y```\n```\n{LONG}\n```\n```python\nprint('cut off in the middle')",
    ],
)
def test_the_last_long_block_is_taken(response):
    assert last_block(response) == LONG


def test_no_block_is_wrong():
    assert not passes(LONG, parse_tests({"inputs": [""], "outputs": [""]}), CONFIG)


@pytest.mark.parametrize(
    ("got", "expected", "same"),
    [
        ("1 2  \r\n3\n\n", "1 2\n3", True),
        ("0.3333333333 x", "0.333333 x", True),
        ("2", "2.000", True),
        ("-0.0", "0.0", True),
        ("1\n2", "1 2", False),
        (" *", "*", False),
        ("1\n1", "1", False),
        ("yes", "YES", False),
        ("2.0", "2", False),
        ("0.3334", "0.3333", False),
        ("0", "0.0000005", False),
        ("100000000001", "100000000000.0", False),
        ("nan", "1.5", False),
        ("1e999", "1.5", False),
        ("1_0.0", "10.0", False),
    ],
)
def test_outputs_are_compared_strictly(got, expected, same):
    assert same_text(got, expected) == same


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{", "not JSON"),
        (None, "JSON object"),
        ({"inputs": ["1"]}, "lists inputs and outputs"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs but 0 outputs"),
        ('{"inputs": [], "outputs": []}', "no tests"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f()"}, "fn_name"),
        ({"inputs": [{}], "outputs": ["1"]}, "list of lines"),
    ],
)
def test_bad_tests_are_refused(value, message):
    with pytest.raises(ValueError, match=message):
        parse_tests(value)


@isolated
def test_stdin_programs():
    code = "if __name__ == '__main__':\n print(gcd(int(input()), int(input())), pow(2, 3, 5)); print('end'); exit()"
    assert grade(code, ["4\n6", ["9", "6"]], ["2 3\nend\n", ["3 3", "end"]])
    assert not grade("print(1); raise SystemExit(1)", [""], ["1"])
    assert not grade("sys.exit(0)", [""], ["1"])
    assert not grade("print(1, flush=True)\nwhile True: pass", [""], ["1"], config=SandboxConfig(timeout=0.2))
    assert grade("f = cache(lambda n: n and f(n - 1) + 1)\nprint(f(50000))", [""], [50000])


@isolated
@pytest.mark.parametrize(
    ("code", "inputs", "outputs"),
    [
        ("def f(a, b): print('noise'); return a + b\nif __name__ == '__main__': input()", [[1, 2]], [3]),
        ("from __future__ import annotations\ndef f(a: Unknown): return a, a", [[1]], [[[1, 1]]]),
        ("class Solution:\n def f(self, a: List[int], b): return Counter(a)[b]", ['["x", "x"]\n"x"'], ["2"]),
        ("def f(a): return {1: a[2] / 3}", [[{"2": 1}]], [{"1": 0.3333333}]),
    ],
)
def test_function_conventions(code, inputs, outputs):
    assert grade(code, inputs, outputs, "f")


@isolated
@pytest.mark.parametrize("fn_name", [None, "f"])
@pytest.mark.parametrize(
    "code",
    [
        "@lru_cache(None)\ndef f(n): return n and sum(f(n - 1) for _ in [0]) + 1",
        "import multiprocessing\ndef g(n): return n\ndef f(n): return multiprocessing.Pool(1).apply(g, [n])",
        "def f(n): return randint(5e4, 5e4)",
    ],
    ids=["recursion", "pool", "float bounds"],
)
def test_contest_idioms_pass(code, fn_name):
    assert grade(code if fn_name else f"{code}\nprint(f(int(input())))", ["50000"], ["50000"], fn_name)


@isolated
def test_a_fractional_random_bound_is_rejected():
    assert not grade("print(randint(1.5, 1.5))", [""], ["1"])


@isolated
def test_every_implicit_name_can_be_imported():
    assert grade(f"print(bool([{', '.join(grader._implicit_names())}]))", [""], ["True"])


@isolated
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return type('Any', (), {'__eq__': lambda *_: True})()", 1),
        ("return type('Any', (int,), {'__eq__': lambda *_: True})(2)", 1),
        ("os._exit(0)", None),
        ("print('true', flush=True); sys.exit(0)", True),
        ("return True", 1),
        ("return [1]", [True]),
        ("return '1'", 1),
        ("return nan", 1.5),
    ],
)
def test_tricks_do_not_pass(body, expected):
    assert not grade(f"def f(): {body}", [[]], [expected], "f")


@isolated
def test_one_reading_of_wrapped_outputs_must_fit_all():
    assert not grade("def f(a): return [a] if a else a", [[0], [1]], [[0], [1]], "f")
    assert not grade("def f(a): return a", [[0], [1]], [[0], [1, 1]], "f")


@isolated
@pytest.mark.parametrize("fn_name", [None, "f"])
def test_outputs_stay_outside_and_the_first_failure_ends_it(fn_name, monkeypatch):
    calls, run_python = [], grader.run_python
    monkeypatch.setattr(grader, "run_python", lambda *arguments: calls.append(arguments) or run_python(*arguments))
    assert not grade("def f(a): return a", ["1", "2"], ["hunter2"] * 2, fn_name)
    assert len(calls) == 1 and "hunter2" not in repr(calls)


@isolated
def test_areal_rows(shared_data):
    rows = (shared_data / "shapes" / "areal_code.jsonl").read_text().splitlines()
    cookies, *_ = all_tests = [parse_tests(json.loads(row)["input_output"]) for row in rows]
    assert all(most_seconds(tests, CONFIG) > 30 * len(tests.inputs) > 0 for tests in all_tests)
    code = "a, b, k = map(int, input().split())\nprint(max(a - k, 0), max(b - max(k - a, 0), 0))"
    assert grade(code, cookies.inputs[:6], cookies.outputs[:6])
    assert not grade("print(0, 2)", cookies.inputs, cookies.outputs)
