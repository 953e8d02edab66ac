"""A workflow of three turns, with a sandboxed program's output between them."""

import asyncio
from typing import Any

from benchmarks.coin import coin


async def turns(row: dict[str, Any], rollout: Any) -> list[Any]:
    async def episode() -> Any:
        trajectory = rollout.start()
        for _ in range(2):
            text = await trajectory.generate(max_new_tokens=5)
            trajectory.observe((await rollout.python("print(len(input()))", f"{text!r}\n")).stdout)
        await trajectory.generate(max_new_tokens=5)
        trajectory.reward = coin(trajectory.text, row)
        return trajectory

    return await asyncio.gather(*(episode() for _ in range(rollout.group_size)))
