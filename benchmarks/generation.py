"""Tokens a second for 64 sampled responses of mixed lengths: the embedded server, an evaluation, and transformers."""

import argparse
import asyncio
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import torch
import transformers

from arealite.runtime.identity import KEY_VARIABLE
from arealite.runtime.machine import inspect_machine
from arealite.telemetry.records import RecordReader
from benchmarks.launch import AREALITE, MODEL, PEER_ALLOCATOR, hardware

GROUP, SHORTEST = 8, 8
_LOADING = """
import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1]), transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


def questions(seed: int) -> list[str]:
    draw = random.Random(seed).randint
    return [
        f"A shop has {draw(3, 40)} boxes of {draw(3, 40)} pens, and sells {draw(2, 9)} pens. How many are left?"
        + " Explain each step." * (number % 2)
        for number in range(8)
    ]


class Peer:
    def __init__(self, name: str) -> None:
        machine = inspect_machine(1)
        torch.set_num_threads(machine.cores)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        dtype, device = torch.bfloat16 if machine.fast_bf16 else torch.float32, "cuda" if machine.gpus else "cpu"
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": text}] for text in texts for _ in range(GROUP)]
        return list(self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])

    def generate(self, prompts: list[list[int]], longest: int, **settings: Any) -> tuple[int, float]:
        """The tokens up to each response's end, and the seconds."""
        inputs = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._model.device)
        started = time.perf_counter()
        outputs = self._model.generate(**inputs, max_new_tokens=longest, do_sample=True, top_k=0, **settings)
        ends = outputs[:, inputs["input_ids"].shape[1] :] == self.tokenizer.eos_token_id
        return int((ends.cumsum(1) - ends.int() == 0).sum()), time.perf_counter() - started


async def time_server(url: str, key: str, prompts: list[list[int]], lengths: list[int]) -> float:
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}, raise_for_status=True) as session:

        async def ask(prompt: list[int], length: int) -> None:
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": length, "ignore_eos": True}}
            async with session.post(f"{url}/generate", json=body | {"return_logprob": True}) as reply:
                assert len((await reply.json())["output_ids"]) == length

        started = time.perf_counter()
        await asyncio.gather(*map(ask, prompts, lengths))
        return time.perf_counter() - started


def compare_servers(name: str, peer: Peer, longest: int, repeats: int) -> None:
    """Lengths are forced, and log-uniform. A padded batch runs as long as its longest row."""
    command = [*AREALITE, "serve", name, "port=0"]
    environment = os.environ | {KEY_VARIABLE: (key := secrets.token_hex(16))}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            url = server.stdout.readline().split()[-1]
            for seed in range(repeats):
                prompts, draw = peer.encode(questions(seed)), random.Random(seed).random
                lengths = [round(SHORTEST * (longest / SHORTEST) ** draw()) for _ in prompts]
                ours = asyncio.run(time_server(url, key, prompts, lengths))
                _, theirs = peer.generate(prompts, max(lengths), min_new_tokens=max(lengths))
                _show("server", sum(lengths) / ours, sum(lengths) / theirs)
        finally:
            server.kill()


def compare_evaluation(name: str, peer: Peer, longest: int) -> None:
    """Responses end by themselves. Ours is timed from the command to its exit; theirs with and without its start."""
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "questions.jsonl"), Path(scratch, "out")
        data.write_text("".join(json.dumps({"prompt": text, "answer": 1}) + "\n" for text in questions(0)))
        settings = [f"model={name}", f"data={data}", f"out={out}", f"n={GROUP}", f"max_new_tokens={longest}"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "evaluation", *settings], stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - started
        ours = sum(row["length"] for row in RecordReader(out / "results.jsonl").read_new()) / seconds
    tokens, seconds = peer.generate(peer.encode(questions(0)), longest)
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", _LOADING, name], check=True)
    _show("evaluation, each with its start", ours, tokens / (seconds + time.perf_counter() - started))
    _show("evaluation, ours alone with it", ours, tokens / seconds)


def _show(what: str, ours: float, theirs: float) -> None:
    print(f"{what:<32} {ours:.0f} tokens/s, transformers {theirs:.0f}: {ours / theirs:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--longest", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if not PEER_ALLOCATOR.items() <= os.environ.items():  # glibc reads it at the start
        os.execve(sys.executable, sys.orig_argv, os.environ | PEER_ALLOCATOR)
    print(f"{arguments.model} on {hardware()}")
    compare_servers(arguments.model, peer := Peer(arguments.model), arguments.longest, arguments.repeats)
    compare_evaluation(arguments.model, peer, arguments.longest)


if __name__ == "__main__":
    main()
