"""Workflows, tools and turns, against a server that writes from a script."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import msgspec
import pytest
import tiny
from aiohttp import web
from aiohttp.test_utils import TestServer
from reference_ppo import make_config
from runs import TESTS, finish, records, tiny_run
from test_rollout import reply, scripted
from test_sandbox import isolation  # noqa: F401

from arealite.data.chat import ChatFormat
from arealite.data.problems import Problem
from arealite.data.prompts import PromptEncoder
from arealite.errors import ServerError
from arealite.messages import Assignment, Attempt, Draft, Grade
from arealite.rollout.tools import python_blocks
from arealite.rollout.workflow import Workflow
from arealite.training.batch import make_batch
from arealite.training.packing import Split, micro_batches

TOKENIZER = tiny.make_tokenizer()
ENDS = [tiny.EOS, tiny.END_OF_TURN]
PROBLEM = Problem("q", "hi", {"prompt": "hi", "extra_info": {"index": 3}})
ONE = ["group_size=1", "ppo.adv_estimator=gae"]


def spelt(text):
    """Letter by letter, which is not how the tokenizer would split "ab"."""
    return [token for letter in text for token in TOKENIZER.encode(letter, add_special_tokens=False)]


def shown(ids):
    return TOKENIZER.decode(ids)


def workflow_of(client, *settings, budget=200, score=len):
    config = make_config(*settings)
    fitted = SimpleNamespace(
        max_new_tokens=budget, longest=budget + 30, context=256, max_prompt_len=30, seeds_requests=True, total_steps=9
    )
    model = SimpleNamespace(eos_ids=ENDS, experts=0, layers=1, experts_per_token=0)
    scorer = SimpleNamespace(grade=lambda _, answers, __: asyncio.sleep(0, [Grade(score(one.text)) for one in answers]))
    encoder = PromptEncoder(TOKENIZER.backend_tokenizer, ChatFormat.of(TOKENIZER, tiny.VOCAB), config.dataset)
    return Workflow(SimpleNamespace(config=config, fitted=fitted, model=model), client, scorer, encoder), config


async def play(replies, *settings, saved=None, **options):
    async with scripted(*replies) as (client, url, received):
        workflow, config = workflow_of(client, *settings, **options)
        assignment = Assignment(Attempt(0, 0), 1, 0, url)
        group = await workflow.run(assignment, PROBLEM, workflow.open(assignment, PROBLEM, 0, saved or Draft()))
    return group, make_batch([group], config, None, 9), received


@contextlib.asynccontextmanager
async def tool_server(answer):
    calls = []

    async def observe(request):
        calls.append(body := await request.json())
        observation, valid = answer(body["actions"][0])
        return web.json_response({"observations": [observation], "dones": body["finish"], "valids": [valid]})

    app = web.Application()
    app.add_routes([web.post("/get_observation", observe)])
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"tools.url=http://127.0.0.1:{server.port}", calls


async def test_the_sampled_ids_reach_the_batch_with_a_second_end_token():
    unusual = [*spelt("ab"), tiny.END_OF_TURN]
    sampling = [
        "ppo.gen.temperature=0.5",
        "ppo.gen.top_p=0.9",
        "ppo.gen.top_k=40",
        "group_size=2",
        "mask_too_long=true",
    ]
    group, batch, received = await play([reply(unusual, "stop")] * 2, *sampling, budget=3)
    assert [response.text for response in group.responses] == ["ab", "ab"]
    assert [sample.tokens for sample in batch.samples] == [[*group.prompt_ids, *unusual]] * 2 and batch.size == 6
    assert len({body["sampling_params"].pop("sampling_seed") for body in received}) == 2
    expected = {"max_new_tokens": 3, "temperature": 0.5, "top_p": 0.9, "top_k": 40, "stop_token_ids": ENDS}
    assert received[0]["sampling_params"] == expected


async def test_generation_size_keeps_the_best_and_of_equals_the_longer_also_after_a_resume():
    scores, sizes = {1: 0.5, 2: 0.0, 3: 0.0, 4: -1.0}, ["group_size=2", "generation_size=4"]
    replies = [reply([*spelt("x" * length), tiny.EOS], "stop") for length in scores]
    group, _, _ = await play(replies, *sizes, score=lambda text: scores[len(text)])
    assert [len(response.text) for response in group.responses] == [1, 3] and len(group.grades) == 4
    again, _, received = await play([], *sizes, saved=group.draft, score=lambda text: scores[len(text)])
    assert again == group and not received


async def test_the_python_tool_and_only_sampled_ids_are_targets(isolation):  # noqa: F811
    first, second = spelt("ab```python\nprint(6 * 7, '<|end|>')\n```\n```output"), [*spelt("ab 42"), tiny.EOS]
    group, batch, received = await play([reply(first, "stop"), reply(second, "stop")], *ONE, "tools.python=true")
    (sample,), (packed,) = batch.samples, micro_batches(batch.samples, Split(1, None))
    assert shown(sample.tokens).endswith("```output\n42 <|end|>\n```\nab 42</s>")
    assert tiny.END_OF_TURN not in sample.tokens[sample.prompt_len :], "a program ended a turn"
    assert packed.targets.tolist() == first + second and received[1]["input_ids"] + second == sample.tokens
    assert packed.tokens[packed.rows[len(first)]] == received[1]["input_ids"][-1]
    assert received[0]["sampling_params"]["stop"] == ["```output"] and not group.responses[0].completion.truncated


def test_python_blocks():
    assert python_blocks("<python>a</python> ```text\nb``` ```py\nc\n``` ```python\nopen") == ["a", "c\n"]


async def test_a_tool_server_with_chat_turns_and_every_limit():
    turns = [
        reply([*spelt("a!"), tiny.END_OF_TURN], "stop"),
        reply([*spelt("b!"), tiny.EOS], "stop"),
        reply(spelt("cccc"), "length"),
    ]
    limits = ["tools.role=tool", "tools.max_turns=2", "tools.max_obs_length=3", "tools.max_action_length=4"]
    async with tool_server(lambda text: ({"obs": "12345", "reward": 0.5}, "!" in text)) as (url, calls):
        group, batch, received = await play(turns, *ONE, url, *limits)
    assert shown(batch.samples[0].tokens).endswith("a:a!<|end|>t:345<|end|>a:b!</s><|end|>t:345<|end|>a:cccc")
    assert [body["sampling_params"]["max_new_tokens"] for body in received] == [4] * 3
    assert [(call["finish"], call["is_last_step"]) for call in calls] == [([False], [False])] * 2 + [([True], [True])]
    assert calls[1]["extra_fields"] == [{"index": 3, "current_step": 1, "max_turns": 2, "turns_left": 1}]
    assert len({call["trajectory_ids"][0] for call in calls}) == 1 and batch.size == 10
    assert group.responses[0].completion.truncated and group.responses[0].grade.extras == {"tool_reward": 1.5}


async def test_observations_count_against_the_budget_and_a_failed_tool_is_a_failed_reward():
    async with tool_server(lambda text: ("x" * 9, True)) as (url, _):
        group, batch, _ = await play([reply(spelt("a>"), "stop")], *ONE, url, "tools.stop=>", budget=10)
    assert group.responses[0].completion.truncated and shown(batch.samples[0].tokens).endswith("a:a>")
    group, batch, _ = await play([reply(spelt("a>"), "stop")], *ONE, url, "tools.stop=>")  # it has closed
    assert "the tool server failed" in group.responses[0].grade.error and not batch.samples


async def test_a_stop_string_that_spans_two_requests_still_ends_the_response():
    replies = [reply(spelt("a<"), "abort"), reply(spelt("/>bbb"), "length")]
    group, _, _ = await play(replies, *ONE, "ppo.gen.stop=</>", budget=7)
    completion = group.responses[0].completion
    assert shown(completion.token_ids) == "a</>" and len(completion.logprobs) == 4 and not completion.truncated


@pytest.mark.parametrize("seed", range(12))
async def test_turns_go_on_from_wherever_they_were_stopped(seed):
    """Whatever was saved is not sampled again, unless the observation before it has changed."""
    rng, turns = random.Random(seed), [spelt("abc>"), spelt("de>"), [*spelt("fgh"), tiny.EOS]]
    stop_in, changes = rng.randrange(3), seed % 3 == 0
    kept = rng.randrange(len(turns[stop_in]))
    observations = {"abc>": "1", "de>": "22"}
    async with tool_server(lambda text: (observations.get(text, ""), True)) as (url, _):
        before = [*(reply(turn, "stop") for turn in turns[:stop_in]), reply(turns[stop_in][:kept], "abort"), None]
        async with scripted(*before) as (client, server, received):
            workflow, _ = workflow_of(client, *ONE, url, "tools.stop=>")
            rollout = workflow.open(assignment := Assignment(Attempt(0, 0), 1, 0, server), PROBLEM, 0, Draft())
            task = asyncio.create_task(workflow.run(assignment, PROBLEM, rollout))
            while len(received) < len(before):
                await asyncio.sleep(0.005)
            draft = msgspec.msgpack.decode(msgspec.msgpack.encode(rollout.draft), type=Draft)
            task.cancel()
        if changes and stop_in:
            observations["abc>"], stop_in, kept = "9", 1, 0
        rest = [turns[stop_in][kept:], *turns[stop_in + 1 :]]
        _, batch, received = await play([reply(turn, "stop") for turn in rest], *ONE, url, "tools.stop=>", saved=draft)
    assert shown(batch.samples[0].tokens).endswith(f"a:abc>{observations['abc>']}de>22fgh</s>")
    assert len(received) == len(rest) and batch.size == 11


async def test_a_draft_of_another_prompt_is_not_used():
    group, _, _ = await play([reply([tiny.EOS], "stop")], *ONE)
    _, _, received = await play([reply([tiny.EOS], "stop")], *ONE, "dataset.system_prompt=new", saved=group.draft)
    assert len(received) == 1


async def test_a_users_workflow_with_prompts_and_rewards_of_its_own():
    replies = [reply(spelt("xyz"), "length")] * 8
    group, batch, _ = await play(replies, "group_size=4", f"workflow.fn={TESTS / 'workflows.py'}:second_thoughts")
    assert shown(batch.samples[0].tokens) == "<s>u:Quick: hi<|end|>a:xyz<|end|>u:You said 3.<|end|>a:xyz"
    assert shown(batch.samples[1].tokens).startswith("<s>u:hi") and group.responses[0].grade.extras == {"first": 3}
    (packed,) = micro_batches(batch.samples, Split(1, None))
    assert len(packed.tokens) < sum(len(sample.tokens) for sample in batch.samples[:2]), "a prefix is computed twice"


async def test_a_workflows_own_fault_is_counted_and_a_servers_is_not_swallowed():
    group, _, _ = await play(
        [reply([5], "stop")] * 9, "group_size=2", f"workflow.fn={TESTS / 'workflows.py'}:returns_text", budget=1
    )
    assert [grade.score for grade in group.grades] == [None, None] and "must return trajectories" in group.grades[
        0
    ].error
    group, _, _ = await play([], f"workflow.fn={TESTS / 'workflows.py'}:cancels_itself")
    assert "CancelledError" in group.grades[0].error
    with pytest.raises(ServerError):
        await play([], f"workflow.fn={TESTS / 'workflows.py'}:swallows_errors")


def test_a_workflow_can_use_a_process_pool(tiny_model, tmp_path):
    """The pool's worker must find `score`, although the file has no importable module name."""
    (workflow := tmp_path / "pool-workflow.py").write_text(
        "import asyncio\n"
        "from concurrent.futures import ProcessPoolExecutor\n"
        "pool = ProcessPoolExecutor(1)\n"
        "def score(index): return index % 2\n"
        "async def run(row, rollout):\n"
        "    trajectories = [rollout.start() for _ in range(rollout.group_size)]\n"
        "    for index, trajectory in enumerate(trajectories):\n"
        "        await trajectory.generate()\n"
        "        trajectory.reward = await asyncio.get_running_loop().run_in_executor(pool, score, index)\n"
        "    return trajectories\n"
    )
    run = finish(tiny_run(tiny_model, tmp_path, f"workflow.fn={workflow}:run", rows=4), tmp_path)
    assert records(run / "samples.jsonl")[0]["rewards"] == [0, 1, 0, 1]
