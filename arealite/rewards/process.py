"""A reward process: a JSON line in, a JSON line out. Scoring runs on its main thread, under a memory cap."""

import asyncio
import os
import resource
import traceback
from collections.abc import Sequence

import msgspec
import psutil

from arealite.messages import Grade
from arealite.rewards.custom import UserReward
from arealite.rewards.parts import Answer
from arealite.rewards.tasks import Call, Setup, Task, Verify
from arealite.runtime.user_code import set_default_start_method


class Graders:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        own = (part.reference for part in setup.parts if part.style not in ("verifier", "judge"))
        self._functions = {reference: UserReward(reference, setup.kwargs) for reference in own}
        if any(part.style == "verifier" for part in setup.parts):  # builds the parser now, not on a response's clock
            self.do(Verify(Answer(r"\boxed{\sqrt{4} x}"), ["2x"]))

    def do(self, task: Task) -> Sequence[Grade | None]:
        if isinstance(task, Call):
            return self._functions[task.reference].grade(task.answers, task.context)
        from arealite.rewards import verifier  # sympy takes a second to import

        if isinstance(task, Verify):
            return [
                verifier.verify(task.answer, task.golds, task.tests, self._setup.sandbox, self._setup.checks_format)
            ]
        return [Grade(0, answer=final) for final in verifier.spell_alike(task.finals)]


def main() -> None:
    # Keep the pipes to ourselves: what the user's code prints goes to the log.
    tasks, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    setup, decoder = msgspec.json.decode(tasks.readline(), type=Setup), msgspec.json.Decoder(Task)
    set_default_start_method()
    asyncio.set_event_loop(asyncio.new_event_loop())  # since Python 3.14, a reward's get_event_loop() raises without it
    graders = Graders(setup)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + (setup.memory_mb << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap if hard == resource.RLIM_INFINITY else min(cap, hard), hard))
    replies.write(b"ready\n")
    replies.flush()
    for line in tasks:
        try:
            reply = msgspec.json.encode(graders.do(decoder.decode(line)))
        except MemoryError:
            reply = msgspec.json.encode(Grade(None, "ran out of memory (reward.memory_mb)", over_limit=True))
        except Exception as error:
            traceback.print_exc()
            reply = msgspec.json.encode(Grade(None, f"{error!a:.500}"))
        replies.write(reply + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
