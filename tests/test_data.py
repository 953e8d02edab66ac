"""From files, as users save them, to token ids."""

import csv
import functools
import http.server
import io
import json
import os
import random
import subprocess
import sys
import threading
import zlib

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import transformers
from runs import ROOT

from arealite.config.supervised import ExamplesConfig
from arealite.config.task import PromptsConfig
from arealite.data import lengths
from arealite.data.chat import ChatFormat
from arealite.data.examples import encode_examples, read_examples
from arealite.data.prompts import PromptEncoder
from arealite.data.readers import Source, read_rows
from arealite.data.sources import locate
from arealite.data.survey import Survey
from arealite.data.table import RowSet, Table, write_problems
from arealite.errors import InputError

ROWS = [{"question": '½ + ½;\n"so", =\u2028?', "answer": "Add them.\n#### 1"}, {"question": "9 + 9?", "answer": "018"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = '{"prompt": "a", "answer": "1"}\n'


def table(delimiter=",", header=("question", "answer"), rows=ROWS):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(r.values() for r in rows)]
    )
    return text.getvalue()


def numbered(rows):
    source = Source("f", "line")
    return [(source, number, fields, None) for number, fields in enumerate(rows, 1)]


def survey_of(rows, need="golds", answer_key=None, name="f", **options):
    survey = Survey(name, need)
    return survey, survey.read(rows, PromptsConfig(**options), answer_key)


def load(path, **options):
    survey, notes = survey_of(read_rows(path, str(path), "dataset.path"), name=path.name, **options)
    return [survey.problem(row) for row in range(len(survey.ends))], notes


def encoder_of(config, template=tiny.TEMPLATE):
    tokenizer = tiny.make_tokenizer(template)
    return PromptEncoder(tokenizer.backend_tokenizer, ChatFormat.of(tokenizer, tiny.VOCAB), config)


def encode(prompt, prompt_format="auto", template=tiny.TEMPLATE, options=None, **columns):
    survey, _ = survey_of(numbered([{"prompt": prompt, "answer": "1", **columns}]))
    encoder = encoder_of(PromptsConfig(prompt_format=prompt_format, **options or {}), template)
    lengths.fit_lengths(survey, encoder, 100)
    return encoder.tokenizer.decode(encoder.encode(survey.problem(0)), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n")),
        ("a.jsonl", "\n" + LINES.replace("\n", "\n  \n").rstrip()),
        ("a.jsonl", LINES.replace('"question"', '"Question"').replace('"answer"', '"ANSWER"')),
        ("a.json", LINES),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.parquet", None),
        ("a.csv", table()),
        ("a.csv", "\ufeff" + table(";", (" Question", "ANSWER")).replace("\n", "\r\n")),
        ("a.csv", f"\n\n{table()},\n\n"),
        ("a.csv", f"sep=|\n{table('|')}"),
        ("a.tsv", table("\t")),
    ],
    ids=range(12),
)
def test_every_form_gives_the_same_problems(tmp_path, name, text):
    if text:
        (tmp_path / name).write_bytes(text.encode())
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    problems, _ = load(tmp_path / name)
    assert [(p.query_id, p.prompt, p.golds) for p in problems] == [
        (0, ROWS[0]["question"], ["1"]),
        (1, "9 + 9?", ["018"]),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt;answer\na;3,5\n", "line 2: .*decimal point"),
        ('prompt,answer\n"a\nb",1\nc,d,2\n', "line 4: it has 3 cells"),
        ("My sums\nprompt,answer\na,1\n", "line 2: .*first line must name the columns"),
        ('prompt,answer\n"a,1\nb,2\n', "line 2: a quotation mark"),
        ("prompt,answer,answer\na,1,2\n", "line 1: .*twice"),
        ("prompt,answer\né,1\n".encode("latin-1"), "line 2: not UTF-8"),
        ("prompt,answer\n", "no rows"),
        ("prompt;answer\na;1.234,5\n", "line 2: .*decimal point"),
        ("prompt,answer\na,['2' '3']\n", "line 2: .*NumPy"),
    ],
    ids=range(9),
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    (path := tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=f"rows.csv.*{message}"):
        load(path)


def test_cells_hold_chats_and_lists_but_an_interval_stays_text(tmp_path):
    chat = [{"role": "user", "content": "it's"}]
    rows = [{"p": json.dumps(chat), "a": '["1", "2"]'}, {"p": repr(chat), "a": "[1, 2]"}]
    (path := tmp_path / "a.csv").write_text(table(header=("prompt", "answer"), rows=rows))
    assert [(p.prompt, p.golds) for p in load(path)[0]] == [(chat, ["1", "2"]), (chat, ["[1, 2]"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '\n{"prompt": "b", ', "line 3: not valid JSON"),
        (GOOD + "[1]", "line 2: must be an object"),
        (GOOD + '{"answer": "1"}', "line 2: no 'prompt'"),
        (GOOD + '{"prompt": "b", "solutions": ["1"]}', "line 2: no 'answer'.*'solutions'"),
        (GOOD + '{"prompt": " ", "answer": "1"}', "line 2: 'prompt' must be text"),
        (GOOD + '{"prompt": [{"role": "user"}], "answer": "1"}', "line 2: 'prompt' must be text"),
        (GOOD + '{"prompt": [{"role": "assistant", "content": "1"}], "answer": "1"}', "line 2: .*assistant's turn"),
        (GOOD + '{"prompt": "b", "answer": {"value": 1}}', "line 2: 'answer' must be text"),
        (GOOD + '{"prompt": "\\ud83d", "answer": "1"}', "line 2: .*surrogate"),
        (GOOD + "[" * 100_000, "line 2: nested too deeply"),
        ((GOOD + '{"prompt": "é"}').encode("latin-1"), "line 2: not UTF-8"),
        (GOOD.encode("utf-16"), "line 1: not UTF-8"),
        ('{"Text": "a"}', "line 1: no column .*'Text'.*dataset.prompt_key"),
        ('{"prompt": "a", "answer": null}', "'answer' has no answer in any row"),
        ('{"prompt": "a", "answer": "3 + 4 = 7 apples. The answer is 7."}', "worked solution"),
        ("\n", "no rows"),
        (GOOD + '{"prompt": "b", "task": "code", "input_output": "{"}', "line 2: .*input_output"),
    ],
    ids=range(17),
)
def test_a_broken_file_is_named_with_its_row(tmp_path, content, message):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        load(path)


def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "rows.jsonl", 0
    for _ in range(500):
        data = bytearray(LINES.encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data))
            data[start : start + rng.randint(0, 12)] = rng.choice(
                [b"", b'"', b"\n", b"null", b"\xff", b"[]", b"1e999", b"\\"]
            )
        path.write_bytes(data)
        try:
            assert all(problem.prompt and problem.golds for problem in load(path)[0])
        except InputError as error:
            refused += 1
            assert "rows.jsonl" in str(error)
    assert 0 < refused < 500


def test_golds_of_every_type_and_rows_without_one(tmp_path):
    answers = [27.0, 1e-7, 0, ["a", 2], None, "", float("nan"), "025"]
    (tmp_path / "a.json").write_text(json.dumps([{"q": "?", "prompt": "no", "x": {"y": answer}} for answer in answers]))
    problems, notes = load(tmp_path / "a.json", prompt_key="q", answer_key="x.y")
    assert {p.query_id: p.golds for p in problems} == {
        0: ["27.0"],
        1: ["0.0000001"],
        2: ["0"],
        3: ["a", "2"],
        7: ["025"],
    }
    assert problems[0].prompt == "?"
    assert notes[-1] == "Left out 3 of the rows of a.json, which have no gold answer: row 5, row 6, row 7."


def test_a_query_id_is_the_rows_own_or_its_index():
    survey, _ = survey_of(numbered({"prompt": "a", "query_id": own} for own in ("x", 7, None, True, 2**70)), "nothing")
    assert [survey.problem(row).query_id for row in range(5)] == ["x", 7, 2, "True", str(2**70)]


def test_a_reference_reaches_a_reward_as_it_is_but_for_gsm8ks_working():
    texts = ["#### Cause\nA virus.\n#### Cure\nRest.", " a ####", "2 + 2\n#### 1,004"]
    survey, _ = survey_of(numbered({"prompt": "?", "answer": text} for text in texts), "truth")
    assert [survey.problem(row).truth for row in range(3)] == [*texts[:2], "1,004"]
    survey, _ = survey_of(
        numbered([{"prompt": "?", "answer": "no", "reward_model": {"ground_truth": texts[2]}}]), "truth"
    )
    assert survey.problem(0).truth == texts[2]


def test_code_and_math_share_a_file():
    tests = json.dumps({"inputs": ["1"], "outputs": ["2"]})
    rows = [{"prompt": "a", "task": "code", "input_output": tests}, {"prompt": "b", "task": "math", "solutions": ["3"]}]
    survey, notes = survey_of(numbered([*rows, {"prompt": "c", "task": "code"}, {"prompt": "d"}]))
    assert [(p.tests, p.golds) for p in map(survey.problem, (0, 1))] == [(tests, []), (None, ["3"])]
    assert survey.has_code and notes[-1].endswith("no gold answer: line 3, line 4.")


def test_templates_system_prompts_and_template_arguments():
    options = {"prompt_template": r"{prompt} [{level}] \boxed{} {x}", "system_prompt": "be brief"}
    assert encode("{level}", options=options, level=3) == r"<s>s:be brief<|end|>u:{level} [3] \boxed{} {x}<|end|>a:"
    chat = [{"role": "system", "content": "old"}, {"role": "user", "content": "hi"}]
    assert encode(chat, options=options, level="z").startswith("<s>s:be brief<|end|>u:hi [z]")
    thinking = {"chat_template_args": {"enable_thinking": False}}
    assert encode("hi", template=tiny.TEMPLATE + "{{ enable_thinking }}", options=thinking).endswith("a:False")
    with pytest.raises(InputError, match=r"line 1: .*cannot act"):
        encode("hi", options=options, task="math", query_id="q")


def test_chats_are_rendered_as_transformers_does(smollm):
    fancy = (
        "{% for m in messages %}\n  {% if loop.index > 9 %}{% break %}{% endif %}\n{% generation %}"
        "{{ m | tojson(indent=1) }}{% endgeneration %}{{ eos_token }}{% endfor %}"
        "{{ tools is none }} {{ strftime_now('%Y') }}{{ mood }}"
    )
    chat = [
        {"role": "user", "content": "<é> & 'b'"},
        {"role": "assistant", "content": "c"},
        {"role": "user", "content": "d"},
    ]
    for tokenizer in (transformers.AutoTokenizer.from_pretrained(smollm), tiny.make_tokenizer(fancy)):
        theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, mood="calm")
        assert ChatFormat.of(tokenizer, 1).render(chat, {"mood": "calm"}) == theirs


def test_every_kind_of_prompt_starts_with_exactly_one_bos():
    chat = "<s>u:hi<|end|>a:"
    assert encode("hi") == encode([{"role": "user", "content": "hi"}]) == encode(chat) == chat
    assert encode("hi", template=tiny.TEMPLATE.replace("{{ bos_token }}", "")) == chat
    assert encode("hi", template=None) == encode("hi", "raw") == encode("hi", task="math", query_id="q") == "<s>hi"
    assert encode("hi", "chat", task="math", query_id="q") == chat


@pytest.mark.parametrize("limit", [30, 75, 10_000])
def test_a_large_file_leaves_out_the_same_prompts_as_tokenizing_all_would(monkeypatch, limit):
    rng, config = random.Random(limit), PromptsConfig(prompt_template="{prompt}{tail}{tail}")
    texts = ["".join(rng.choices(["ab", "é", "x"], k=rng.randint(1, 40))) for _ in range(400)] + ["x" * 11_000_000]
    chats = [[{"role": "system", "content": "s"}, {"role": "user", "content": text}] for text in texts[:50]]
    rows = [{"prompt": prompt, "answer": 1, "tail": "y" * rng.randint(0, 5)} for prompt in texts + chats]
    survey, _ = survey_of(numbered(rows), prompt_template=config.prompt_template)
    exact = lengths.fit_lengths(survey, encoder_of(config), limit)
    monkeypatch.setattr(lengths, "ALL_UP_TO", 10)
    monkeypatch.setattr(lengths, "_SAMPLED", 5)
    quick = lengths.fit_lengths(survey, encoder_of(config), limit)
    assert quick.rows.tolist() == exact.rows.tolist() and exact.longest <= quick.longest <= limit
    assert quick.notes == exact.notes and 400 not in exact.rows and f"over {limit} tokens" in exact.notes[0]


def test_with_no_prompt_short_enough_that_is_an_error():
    with pytest.raises(InputError, match="every prompt is over 100 tokens"):
        encode("x" * 100)


def test_messages_need_a_template():
    with pytest.raises(InputError, match=r"line 1: .*chat template"):
        encode([{"role": "user", "content": "hi"}], template=None)


@pytest.mark.parametrize(
    ("name", "count", "first_gold"),
    [
        ("gsm8k_train.jsonl", 7473, "72"),
        ("math_train.jsonl", 7470, "0"),
        ("math500.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("shapes/deepscaler_list.json", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("shapes/areal_boba_math.jsonl", 10, r"\boxed{37}"),
        ("shapes/verl_deepscaler.parquet", 1208, None),
        ("shapes/areal_code.jsonl", 5, None),
        ("aime25.jsonl", 30, "70"),
        ("amc23.jsonl", 40, "27.0"),
    ],
)
def test_public_data_sets_work_as_they_are(shared_data, tmp_path, name, count, first_gold):
    survey, _ = survey_of(read_rows(shared_data / name, name, "dataset.path"))
    last = survey.problem(count - 1)
    assert len(survey.ends) == count and first_gold in (None, *survey.problem(0).golds)
    write_problems(
        tmp_path / "rows.json", survey, lengths.fit_lengths(survey, encoder_of(PromptsConfig()), 10_000).rows
    )
    assert Table(tmp_path / "rows.json").problem(count - 1, RowSet("", "", count, survey.columns, "golds")) == last


HUB = {
    "openai/gsm8k": {
        "README.md": "---\nconfigs:\n"
        + "".join(
            f"- config_name: {name}\n  data_files:\n  - {{split: train, path: {name}/train-*}}\n"
            f"  - {{split: test, path: {name}/test-*}}\n"
            for name in ("main", "socratic")
        )
        + "---\n",
        **dict.fromkeys(
            ("main/train-0.jsonl", "main/train-1.jsonl", "main/test-0.jsonl", "socratic/test-0.jsonl"), GOOD
        ),
    },
    "HuggingFaceH4/MATH-500": {"README.md": "Sums.", "test.jsonl": GOOD},
    "org/one": {"sums.json": GOOD},
    "org/two": {"a.json": GOOD, "b.json": GOOD},
}


@pytest.fixture
def hub_url():
    """The URL of a stand-in for the hub's HTTP interface."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].removeprefix("/api").split("/")
            files, body = HUB.get("/".join(parts[2:4])), b""
            if files and "resolve" in parts:
                body = files["/".join(parts[6:])].encode()
            elif files and "tree" in parts:
                body = json.dumps(
                    [
                        {"type": "file", "path": name, "size": len(text), "oid": f"{zlib.crc32(name.encode()):040x}"}
                        for name, text in files.items()
                    ]
                ).encode()
            elif files:
                body = json.dumps(
                    {"id": "x", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
                ).encode()
            self.send_response(200 if files else 404)
            for name, value in (
                ("Content-Length", len(body)),
                ("X-Repo-Commit", "a" * 40),
                ("ETag", f"{zlib.crc32(self.path.encode()):040x}"),
            ):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(hub_url, monkeypatch, tmp_path):
    """Point this process's real hub client at the stand-in."""
    download = functools.partial(huggingface_hub.snapshot_download, endpoint=hub_url, cache_dir=tmp_path, token=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


@pytest.mark.parametrize(
    "command",
    [
        "launcher.local --config gsm8k actor.path={model} dataset.prompt_template=null ppo.gen.max_new_tokens=8 "
        "dataset.train_bs_n_seqs=1 n_gpus_per_node=0 cluster.fileroot={output} --dry-run",
        "evaluation model={model} data=math_500 max_new_tokens=8 out={output} --dry-run",
    ],
    ids=["training", "evaluation"],
)
def test_hub_data_loads_in_a_new_process_whose_stderr_is_a_pipe(hub_url, tiny_model, tmp_path, command):
    """The hub client imports its submodules lazily, and this process has already imported all of them."""
    environment = os.environ | {"HF_ENDPOINT": hub_url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    environment["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    del environment["HF_HUB_DISABLE_PROGRESS_BARS"]
    arguments = [word.format(model=tiny_model, output=tmp_path / "output") for word in command.split()]
    result = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert any((tmp_path / "cache").glob("datasets--*/snapshots/*/**/test*.jsonl"))
    assert "Fetching" not in result.stderr, "a progress bar was written to a pipe"


def test_data_from_the_hub(hub):
    def found(name, split="train"):
        return [str(path).partition("a" * 40)[2] for path in locate(name, "key", split) if path.read_text() == GOOD]

    assert found("openai/gsm8k") == ["/main/train-0.jsonl", "/main/train-1.jsonl"]
    assert found("gsm8k", "test") == found("openai/gsm8k:test") == ["/main/test-0.jsonl"]
    assert found("openai/gsm8k:socratic", "test") == found("hf-dataset://openai/gsm8k@main/socratic/test-0.jsonl")
    assert found("math_500", "test") == ["/test.jsonl"] and found("org/one") == ["/sums.json"]
    refusals = {
        "gsm8k": "is a benchmark",
        "openai/gsm8k:dev": "no split dev",
        "HuggingFaceH4/MATH-500": "only files of other splits",
        "org/two": "several data files",
        "org/none": "did not serve it",
        "org/rows.jsonl": "no such file",
    }
    for name, message in refusals.items():
        with pytest.raises(InputError, match=f"key={name}.*{message}"):
            found(name)


def examples(rows, limit=64, template=tiny.TEMPLATE, **options):
    config, notes = ExamplesConfig(**options), []
    encoder = encoder_of(config, template)
    found = encode_examples(read_examples("f", numbered(rows), config), encoder, limit, notes)
    decode = functools.partial(encoder.tokenizer.decode, skip_special_tokens=False)
    return [(decode(one.token_ids), decode(one.answer_ids)) for one in found], notes


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "answer": "yo"},
        {"question": "hi", "response": "yo"},
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]},
        {"prompt": [{"role": "user", "content": "hi"}], "completion": [{"role": "assistant", "content": "yo"}]},
    ],
)
def test_an_example_ends_as_the_template_ends_a_turn(row):
    assert examples([row]) == ([("<s>u:hi<|end|>a:", "yo<|end|>")], [])


def test_an_answer_keeps_reasoning_that_the_template_would_drop():
    template = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    assert examples([{"prompt": "hi", "answer": "hm</think>yo"}], template=template)[0][0][1] == "hm</think>yo</s>"


def test_a_token_that_spans_the_seam_belongs_to_the_answer():
    assert examples([{"prompt": "xa", "answer": "bc"}], prompt_format="raw")[0] == [("<s>x", "abc</s>")]


def test_cut_and_lost_examples_are_counted():
    found, notes = examples([{"prompt": "hi", "answer": "yo yo"}, {"prompt": "hi there", "answer": "x"}], limit=10)
    assert found == [("<s>u:hi<|end|>a:", "yo")] and "Left out 1" in notes[0] and "1 answers in f are cut" in notes[1]


@pytest.mark.parametrize("answer", [None, "", " ", float("nan"), True, {"a": 1}, "\ud800"])
def test_an_example_without_an_answer_is_named(answer):
    with pytest.raises(InputError, match="f, line 2: the answer"):
        examples([{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": answer}])
