"""`arealite serve`: the embedded server alone."""

import os
import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from arealite.config import browser, load
from arealite.config.model import EmbeddedConfig
from arealite.config.options import option
from arealite.errors import InputError
from arealite.runtime.identity import KEY_VARIABLE, LOOPBACK
from arealite.runtime.tasks import run_until_stopped
from arealite.telemetry.console import say

_CACHE_SHARE = 0.5


@dataclass(kw_only=True)
class ServeConfig(EmbeddedConfig):
    model: str | None = option(None, "A Hugging Face directory or hub id.")
    host: str = option(LOOPBACK, "The address to listen on.")
    port: int = option(30000, "0 takes any that is free.", ge=0, le=65535)
    bf16: bool | None = option(None, "Compute in bf16, not fp32. Unset: where the hardware is fast at it.")


def serve(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        say(
            f"arealite serve model=PATH [key=value]...\n\nIt speaks SGLang's /generate. Its key is {KEY_VARIABLE}, or "
            "a new one.\n"
        )
        browser.show_topic(Console(), ServeConfig, browser.TOP_LEVEL)
        return 0
    config = load.build(ServeConfig, [load.read_override(word if "=" in word else f"model={word}") for word in argv])
    if not config.model:
        raise InputError("model is required. See arealite serve --help.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _serve(config, Path(scratch))
        except OSError as error:
            raise InputError(f"host={config.host} port={config.port}: {error}") from None
    return 0


def _serve(config: ServeConfig, scratch: Path) -> None:
    from arealite.generation.embedded import server
    from arealite.models.pretrained import open_pretrained
    from arealite.runtime.cores import CoreShare
    from arealite.runtime.machine import inspect_machine

    model, machine = open_pretrained(str(config.model), "model"), inspect_machine(1)
    spec, is_bf16 = model.spec, machine.fast_bf16 if config.bf16 is None else config.bf16
    width = 2 if is_bf16 else 4
    room = int(_CACHE_SHARE * (machine.memory - width * spec.parameters) / (width * spec.cache_values))
    if (tokens := config.max_total_tokens or min(room, config.max_running_requests * spec.context)) < 2:
        raise InputError(f"model={config.model}: its weights do not fit in {machine.memory >> 30} GiB.")
    sizes = server.Sizes(
        "bfloat16" if is_bf16 else "float32",
        "cuda" if machine.gpus else "cpu",
        tokens,
        config.max_running_requests,
        not (spec.foreign or spec.window),
    )
    cores = CoreShare(scratch / "cores", machine.cores, 0, 1)
    engine = server.make_engine(spec, sizes, model.tokenizer.backend_tokenizer.decode, cores)
    key = os.environ.get(KEY_VARIABLE) or secrets.token_hex(16)
    shown = f"${KEY_VARIABLE}" if os.environ.get(KEY_VARIABLE) else key

    def announce(url: str) -> None:
        say(f"Serving {config.model} at {url}\nRequests need the header  Authorization: Bearer {shown}")

    run_until_stopped(server.serve(engine, key, config.host, announce, config.port))
