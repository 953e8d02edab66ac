"""An SGLang server as a process of a run: it starts SGLang, announces it when it is ready, and ends with it."""

import asyncio
import contextlib
import os
import socket
import sys
from pathlib import Path

import msgspec
import psutil

from arealite.errors import RunError, ServerError
from arealite.generation.connection import Access, Connection
from arealite.generation.sglang.flags import command_line, server_environment, server_flags
from arealite.generation.sglang.install import SCRIPTS, interpreter
from arealite.generation.sglang.running import ServerInfo
from arealite.runtime.addresses import AddressBook, server_name
from arealite.runtime.identity import KEY_VARIABLE, get_user_python_path, own_host, own_life, own_name, run_key
from arealite.runtime.job import Job
from arealite.runtime.lives import Lives
from arealite.runtime.tasks import Tasks, first_of


def _reserve(holder: contextlib.ExitStack, host: str) -> int:
    """A port that no other program is given. SGLang can still bind it, since we never listen on it."""
    reservation = holder.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return int(reservation.getsockname()[1])


def _shared_memory_files() -> list[str]:
    """SGLang removes these only when it is left to shut down by itself."""
    maps = (entry for process in psutil.Process().children(recursive=True) for entry in process.memory_maps())
    return sorted({entry.path for entry in maps if entry.path.startswith("/dev/shm/sgl")})


async def _announce(job: Job, index: int, url: str) -> None:
    async with Connection(Access(run_key(), run_key())) as connection:
        while True:
            with contextlib.suppress(ServerError):
                await connection.get(url, "ready")
                info = msgspec.json.decode(await connection.get(url, "server_info"), type=ServerInfo)
                break
            await asyncio.sleep(0.2)
    with contextlib.suppress(psutil.Error):  # a helper of its start-up may just have ended
        Lives(job.directory.lives).declare_litter(own_name(), _shared_memory_files())
    if info.max_req_len < job.fitted.longest:
        raise RunError(
            f"SGLang has room for {info.max_req_len} tokens, and a prompt with its response needs up to "
            f"{job.fitted.longest}. Lower ppo.gen.max_new_tokens, or give the server more memory."
        )
    AddressBook(job.directory.addresses).publish(server_name(index), own_life(), url)


async def _keep(job: Job, index: int, part: int, holder: contextlib.ExitStack) -> int:
    name, life, host, book = server_name(index), own_life(), own_host(), AddressBook(job.directory.addresses)
    python, port = interpreter(job.config.actor.sglang), _reserve(holder, host)
    flags = server_flags(job, index, life) | {"host": host, "port": port, "node_rank": part}
    environment = {**os.environ, **server_environment(job, host), KEY_VARIABLE: run_key()}
    environment["PYTHONPATH"] = get_user_python_path()
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])  # it compiles with ninja
    if flags["nnodes"] == 1:  # the default rendezvous is a TCP store, which listens on every interface
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{job.directory.rendezvous}-{name}.{life}"
    else:
        if part == 0:
            book.publish(f"{name}-head", life, f"{host}:{_reserve(holder, host)}")
        flags["dist_init_addr"] = await book.find(f"{name}-head", life)
    command = [python, "-P", str(SCRIPTS / "launch_server.py"), *command_line(flags)]
    print(*command)
    sglang = await asyncio.create_subprocess_exec(*command, env=environment)
    tasks = Tasks()
    if part == 0:
        tasks.start(_announce(job, index, f"http://{host}:{port}"))
    await first_of(sglang.wait(), tasks.until_failure())
    return await sglang.wait()


def main(job: Job, index: int) -> None:
    """`index` counts processes: a server that spans nodes has one on each."""
    with contextlib.ExitStack() as holder:
        status = asyncio.run(_keep(job, *divmod(index, len(job.fitted.server_nodes(0))), holder))
    print(f"SGLang ended with status {status}.", file=sys.stderr)
    os._exit(1)
