"""A process group for weights alone, which meets SGLang's `init_custom_process_group` in the same TCP store."""

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

from arealite.generation.protocol import JoinRequest

_ABORT_BUT_LIVE_ON = "2"  # by default, a peer's death ends the whole process


class Collective:
    """Joining and broadcasting block until the others take part, and raise RuntimeError if they do not in time."""

    def __init__(self, place: JoinRequest, host: str, device: torch.device, seconds: float) -> None:
        self._timeout = datetime.timedelta(seconds=seconds)
        store: dist.Store = dist.TCPStore(place.master_address, place.master_port, timeout=self._timeout)
        for prefix in (place.group_name, f"{place.group_name}/", f"{device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._group: Any
        if place.backend == "gloo":
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=host)], self._timeout
            self._group = dist.ProcessGroupGloo(store, place.rank_offset, place.world_size, options)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * self._timeout
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = _ABORT_BUT_LIVE_ON  # each group reads it as it is made
            self._group = dist.ProcessGroupNCCL(store, place.rank_offset, place.world_size, options)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From rank 0."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([tensor], options).wait(self._timeout)

    def close(self) -> None:
        self._group.abort()
