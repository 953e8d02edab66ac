"""Rewards as users write them, good and bad."""

import asyncio
import os
import subprocess
import sys
import time
import zlib

import numpy as np


def coin(response, row):
    return zlib.crc32(response.encode()) & 1


def coin_by_row(response, row):
    """Unlike `coin`, it still varies over the rows when a model gives them all the same response."""
    return coin(response + row["prompt"], row)


def digits(response, row):
    return {"score": sum(map(str.isdigit, response)) / 8, "length": len(response), "note": "text", "list": np.ones(2)}


def broken(response, row):
    return row["no such column"]


def broken_from_8(response, row):
    return coin(response, row) if row["answer"] <= 8 else broken(response, row)


def zero_from_8(response, row, seen=[]):  # noqa: B006
    """Right for eight groups of four, and never again."""
    seen.append(response)
    return len(seen) <= 32


def with_a_child(response, row):
    if not hasattr(with_a_child, "child"):
        with_a_child.child = subprocess.Popen(["sleep", "600"])
    return coin(response, row)


def obedient(response, row):
    """Does what the response says."""
    print("this must not reach the pool's pipe")
    actions = {
        "raise": lambda: 1 / 0,
        "nan": lambda: float("nan"),
        "none": lambda: None,
        "text": lambda: "1",
        "hang": lambda: time.sleep(600),
        "grow": lambda: len(bytearray(1 << 30)),
        "exit": lambda: sys.exit("no API key"),
        "die": lambda: os._exit(3),
        "row": lambda: row["value"],
    }
    return actions[response]()


async def asynchronous(response, row, loops=set()):  # noqa: B006
    loops.add(asyncio.get_running_loop())
    return 2.5 / len(loops)


def verl_style(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth and data_source == "sums"), "index": extra_info["index"]}


def verl_scorer(solution_str, ground_truth, method="strict"):
    return float(method == "loose" and ground_truth in solution_str)


def trl_style(prompts, completions, **columns):
    return [1.0]


def paced_coin(response, row):
    if not os.path.exists(os.environ["HURRY"]):
        time.sleep(0.05)
    return coin(response, row)


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, bonus=0):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    return [
        {"score": (text == truth) + bonus, "index": extra["index"], "source": source}
        for source, text, truth, extra in rows
    ]


def trl_chat(completions, level, completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [
        None if not turn["content"] else hard * len(ids)
        for (turn,), hard, ids in zip(completions, level, completion_ids, strict=True)
    ]


async def trl_async(prompts, completions, **kwargs):
    return [float(text in prompt) for prompt, text in zip(prompts, completions, strict=True)]


async def waits_for_its_group(response, row, arrived=[]):  # noqa: B006
    arrived.append(response)
    while len(arrived) < 3:
        await asyncio.sleep(0.01)
    return 1 / int(response)


def needs_a_column(completions, absent):
    return absent


def slow_coin(response, row):
    time.sleep(0.02)
    return coin(response, row)


def likes_itself(response, row):
    """It pays for repeating one letter, and nothing ever counts as a success."""
    return response.count("a") / 8 - 2
