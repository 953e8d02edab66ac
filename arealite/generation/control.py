"""The calls that manage a generation server."""

from collections.abc import Sequence

import msgspec

from arealite.generation.connection import Connection
from arealite.generation.protocol import (
    AbortRequest,
    ChecksumReply,
    ChecksumRequest,
    LoadsReply,
    MemoryRequest,
    PauseRequest,
    UpdateRequest,
)


class Control(Connection):
    async def pause(self, server: str, keeps_routes: bool = False) -> None:
        """Running requests stay open and give up their cache, and with it the experts that their tokens went to.

        To keep those, they are aborted instead, which costs SGLang a second. Only mode="retract" reaches SGLang's
        scheduler. Without it, an ended request can still be in the batch, and a flush or a memory release is refused.
        """
        if keeps_routes:
            await self.command(server, "pause_generation", PauseRequest("abort"))
        await self.command(server, "pause_generation", PauseRequest("retract"))

    async def abort_all(self, server: str) -> None:
        """Requests are answered with the tokens that they have."""
        await self.command(server, "abort_request", AbortRequest(abort_all=True))

    async def unpause(self, server: str) -> None:
        await self.command(server, "continue_generation")

    async def release_memory(self, server: str, keeps_weights: bool, keeps_routes: bool) -> None:
        """The server stays paused. Weights that it does not keep must all be sent again."""
        await self.pause(server, keeps_routes)
        await self.command(server, "release_memory_occupation", MemoryRequest(["kv_cache"] if keeps_weights else None))

    async def regain_memory(self, server: str) -> None:
        await self.command(server, "resume_memory_occupation")

    async def load_folder(self, server: str, folder: str, version: int) -> None:
        await self.command(server, "update_weights_from_disk", UpdateRequest(folder, self.access.version_name(version)))

    async def checksums(self, server: str) -> Sequence[dict[str, str]]:
        """For each of the server's ranks."""
        reply = await self.command(server, "weights_checker", ChecksumRequest("raw_checksum"))
        return [rank.checksums for rank in msgspec.json.decode(reply, type=ChecksumReply).ranks]

    async def tokens_in_use(self, server: str) -> int:
        """Answered at once, also during a pause."""
        reply = msgspec.json.decode(await self.get(server, "v1/loads?include=core"), type=LoadsReply)
        return sum(load.num_total_tokens for load in reply.loads)
