"""Validation during a run, `python -m evaluation`, and their figures."""

import http.server
import itertools
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import threading
from collections import Counter
from statistics import fmean

import pytest
import tiny
from runs import PACED, ROOT, TESTS, LiveRun, finish, launch, records, tiny_run, wait_until, write_rows

from arealite.scores.statistics import interval, majority_at, paired_interval, pass_at
from evaluation.cli import evaluate

EVALUATE = [sys.executable, "-m", "evaluation"]
thorough = pytest.mark.thorough


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_pass_and_majority_equal_their_means_over_all_choices():
    answers, correct = ["1", "1", "2", "3.0", "3", "", "", ""], [False] * 3 + [True] * 2 + [False] * 3

    def vote(chosen):
        counts = Counter("right" if correct[i] else answers[i] for i in chosen if answers[i])
        leaders = [answer for answer, count in counts.items() if count == max(counts.values())]
        return ("right" in leaders) / max(1, len(leaders))

    for k in range(1, 9):
        choices = list(itertools.combinations(range(8), k))
        assert pass_at(k, 8, 2) == pytest.approx(fmean(any(correct[i] for i in chosen) for chosen in choices))
        assert majority_at(k, answers, correct) == pytest.approx(fmean(map(vote, choices)), abs=0.07 * (k < 8))


def test_intervals_have_known_values_and_cover_the_truth():
    assert interval([1] * 8 + [0] * 2) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert paired_interval([0] * 30)[0] < 0 < paired_interval([0] * 30)[1]
    rng = random.Random(0)
    draws = [paired_interval(rng.choices([-1, 0, 1], [0.05, 0.8, 0.15], k=60)) for _ in range(1000)]
    assert 0.93 < fmean(low <= 0.1 <= high for low, high in draws) < 0.985


def test_a_file_of_responses_is_graded_in_order_and_compared(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ""), monkeypatch.setenv("AREALITE_USER_PYTHONPATH", "")
    rows = [{"response": r"\boxed{4}", "answer": 4}, {"response": "So 5", "answer": "5", "truncated": True}]
    for name, more in (("a", "6"), ("b", "7")):
        (folder := tmp_path / name).mkdir()
        (folder / "r.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in [*rows, {"response": more, "answer": ["7"]}])
        )
        assert evaluate([f"responses={folder / 'r.jsonl'}", f"out={folder}", "reward.n_workers=1"]) == 0
    assert [row["correct"] for row in records(tmp_path / "b" / "results.jsonl")] == [True, False, True]
    assert summary(tmp_path / "a")["accuracy"] == pytest.approx(1 / 3)
    assert evaluate([f"compare={tmp_path / 'a'},{tmp_path / 'b'}", f"out={tmp_path}"]) == 0
    assert "0.333 -> 0.667, a difference of +0.333" in capsys.readouterr().out
    (other := tmp_path / "other.jsonl").write_text(
        '{"response": "1", "answer": 1, "query_id": 7}\n' * 2 + '{"response": "", "answer": null}'
    )
    assert evaluate([f"responses={other}", f"out={tmp_path / 'c'}"]) == 1 and summary(tmp_path / "c")["pass@2"] == 1
    assert evaluate([f"compare={tmp_path / 'a'},{tmp_path / 'c'}"]) == 2
    for wrong in (
        [f"responses={tmp_path / 'a/results.jsonl'}", f"out={tmp_path / 'a'}"],
        ["model=m", "out=o"],
        ["responses=x", "out=o", "n=2"],
    ):
        assert evaluate(wrong) == 2


@pytest.fixture
def tool_url():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET({"observations": [f"[{len(call['actions'][0])}]"], "dones": call["finish"], "valids": [True]})

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", []),
        pytest.param("qwen3_moe", ["tools.role=user", "allocation_mode=d1", "ppo.disable_value=false"], marks=thorough),
        pytest.param(
            "llama", ["actor.lora.rank=2", "deterministic=true", "allocation_mode=embedded.d2+d2"], marks=thorough
        ),
        pytest.param("llama", ["SGLANG"], marks=thorough),
    ],
)
def test_a_tool_run_validates_and_its_printed_command_repeats_the_last_score(request, tmp_path, tool_url, family, more):
    if more == ["SGLANG"]:
        more = [f"actor.sglang.python={request.getfixturevalue('sglang_python')}"]
    files = [write_rows(tmp_path / "near.jsonl", 9), tmp_path / "absent.jsonl", write_rows(tmp_path / "far.jsonl", 30)]
    settings = [
        f"tools.url={tool_url}",
        f"tools.stop={','.join('abcdefghijklmnopqrstuvwxyz')}",
        "ppo.gen.max_new_tokens=48",
        "max_head_offpolicyness=0",
    ]
    settings += [
        f"dataset.valid_paths={','.join(map(str, files))}",
        "exp_ctrl.eval_freq_steps=3",
        "dataset.prompt_template=Q: {prompt}",
    ]
    settings.append(f"reward.fn={TESTS / 'reward_functions.py'}:coin_by_row")
    result = launch(tiny_run(tiny.make_model(tmp_path / "model", family), tmp_path, *settings, *more))
    assert result.returncode == 0 and "Skipped: dataset.valid_paths=" in result.stdout, result.stderr
    run = tmp_path / "ppo_math" / "t"
    metrics = records(run / "metrics.jsonl")
    print("turns", [row["turns"] for row in metrics], "logprob_gap", [row["logprob_gap"] for row in metrics])
    assert all(row["turns"] > 2 and row["observation_len"] > 3 and row["logprob_gap"] < 1e-3 for row in metrics)
    assert [row["step"] for row in metrics if "valid/far/accuracy" in row] == [3, 4]
    assert "validation at step 0  near: accuracy" in result.stdout and summary(run / "eval/step-0")["problems"] == 39

    command = shlex.split(result.stdout.splitlines()[-1])
    again = subprocess.run([sys.executable, *command[1:]], cwd=ROOT, capture_output=True, text=True)
    assert again.returncode == 0 and "Note" not in again.stderr, again.stderr
    assert summary(run / "eval/step-4-again") == summary(run / "eval/step-4")
    assert 0 < summary(run / "eval/step-4")["sets"]["far"]["accuracy"] == metrics[-1]["valid/far/accuracy"] < 1
    responses = [
        [row["response"] for row in records(run / f"eval/step-{name}/results.jsonl")] for name in ("0", "4", "4-again")
    ]
    assert responses[0] != responses[1] == responses[2]


@thorough
def test_an_evaluation_is_seeded_and_goes_on_after_a_stop(tiny_model, tmp_path):
    data, environment = write_rows(tmp_path / "rows.jsonl", 60), os.environ | {"HURRY": str(tmp_path / "hurry")}
    command = [
        *EVALUATE,
        f"model={tiny_model}",
        f"data={data}",
        "n=4",
        "max_new_tokens=8",
        "limit=50",
        PACED,
        "actor.bf16=false",
    ]
    journal = tmp_path / "a/runs/evaluation/journal.jsonl"
    with subprocess.Popen([*command, f"out={tmp_path / 'a'}"], cwd=ROOT, env=environment) as first:
        wait_until(lambda: first.poll() is not None or (journal.exists() and journal.read_text().count("\n") > 5), 120)
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 143 and not (tmp_path / "a" / "summary.json").exists()
    (tmp_path / "hurry").touch()
    for name in "ab":
        subprocess.run([*command, f"out={tmp_path / name}"], cwd=ROOT, env=environment, check=True)
    rows = records(tmp_path / "a" / "results.jsonl")
    assert len(records(journal)) == 50 and rows == records(tmp_path / "b" / "results.jsonl")
    assert [(row["query_id"], row["sample"]) for row in rows] == list(itertools.product(range(50), range(4)))
    assert summary(tmp_path / "a")["pass@4"] > summary(tmp_path / "a")["pass@1"] == summary(tmp_path / "a")["mean@4"]
    other = subprocess.run(
        [*command, f"out={tmp_path / 'a'}", "temperature=0.5"], cwd=ROOT, capture_output=True, text=True
    )
    assert other.returncode == 2 and "gen_config.temperature" in other.stderr


@thorough
def test_a_validation_that_a_stop_breaks_off_is_made_up_for(tiny_model, tmp_path):
    arguments = tiny_run(tiny_model, tmp_path, PACED, f"dataset.valid_paths={write_rows(tmp_path / 'v.jsonl', 150)}")
    with LiveRun(arguments, tmp_path) as run:
        run.wait(lambda: (run.path / "trained.jsonl").exists() and len(records(run.path / "trained.jsonl")) == 16)
        run.launcher.send_signal(signal.SIGTERM)
        assert run.launcher.wait(60) == 143 and not (run.path / "eval" / "step-4").exists()
    with LiveRun(arguments, tmp_path) as run:
        assert run.end() == 0 and summary(run.path / "eval" / "step-4")["problems"] == 150, run.output


@thorough
def test_auto_eval_and_a_users_workflow(tiny_model, tmp_path):
    settings = [
        f"workflow.fn={TESTS / 'workflows.py'}:second_thoughts",
        "ppo.gen.max_new_tokens=40",
        "dataset.max_prompt_len=40",
        "max_head_offpolicyness=0",
    ]
    settings += [
        "auto_eval=true",
        f"auto_eval_config.data_names={write_rows(tmp_path / 'b.jsonl', 5)}",
        "exp_ctrl.save_freq_steps=2",
    ]
    result = launch(tiny_run(tiny_model, tmp_path, *settings))
    assert result.returncode == 0, result.stderr
    assert all(f"auto_eval at step {step}  b: accuracy" in result.stdout for step in (0, 2, 4)), result.stdout
    assert all(
        row["logprob_gap"] < 1e-3 and row["turns"] == 2 for row in records(tmp_path / "ppo_math/t/metrics.jsonl")
    )


@thorough
def test_every_public_file_trains_as_it_is(shared_data, tmp_path):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=8192)
    files = [
        path
        for path in shared_data.rglob("*")
        if path.suffix in (".jsonl", ".json", ".parquet") and "grader" not in path.name
    ]
    for path in files:
        (folder := tmp_path / path.stem).mkdir()
        run = finish(tiny_run(model, folder, f"dataset.path={path}", "exp_ctrl.total_train_steps=1"), folder)
        assert [row["reward_errors"] for row in records(run / "metrics.jsonl")] == [0]
    assert len(files) == 11
