"""Checkpoints that are written beside training."""

import itertools
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from reference_ppo import Trainer, make_config, make_groups

from arealite.runtime.machine import spare_memory
from arealite.training.errands import Errands
from arealite.training.lending import Lender
from arealite.training.shards import save_tensors


@pytest.mark.parametrize("stay_on_host", [True, False])
def test_the_weights_are_written_as_they_were_and_in_order_while_there_is_room(stay_on_host):
    errands, lender, weight, written, taken = Errands(room=20), Lender(stay_on_host), torch.zeros(2), [], []
    for _ in range(3):
        taken.append(
            errands.put_off(
                lambda pairs: written.append(dict(pairs)["w"].tolist()), lender, [("w", weight)], "float32", 2
            )
        )
        lender.recall()
        weight += 1
    assert taken == [True, True, False] and not written
    errands.start()
    errands.finish()
    assert written == [[0, 0], [1, 1]]


@pytest.mark.parametrize("read", range(4))
def test_a_loan_may_be_recalled_at_any_point(read):
    lender, weights = Lender(stay_on_host=True), torch.zeros(3, 2)
    reader = iter(lender.lend(enumerate(weights), torch.float32))
    taken = list(itertools.islice(reader, read))
    lender.recall()
    weights += 1
    assert [(name, weight.tolist()) for name, weight in [*taken, *reader]] == [(name, [0, 0]) for name in range(3)]


@pytest.mark.parametrize(
    "setting", ["backend=megatron", "backend=fsdp", "param_offload=true", "optimizer.offload=true"]
)
def test_a_late_write_has_the_state_of_its_own_step(tiny_model, tmp_path, setting):
    backend = setting if "backend" in setting else "backend=megatron"
    config = make_config(f"actor.{setting}", f"ref.{backend}", "ppo.kl_ctl=0.1", "ref_ema_eta=0.5")
    trainer, groups = Trainer(tiny_model, config), make_groups(tiny.load_model(tiny_model))
    trainer.step(groups)
    for name, errands in (("at-once", Errands()), ("late", Errands(room=1e9))):
        (tmp_path / name).mkdir()
        paths = [path for pair in trainer.models.items() for path in save_tensors(tmp_path / name, *pair, errands)]
    trainer.step(groups)
    assert len(paths) == 4 and not any(map(Path.exists, paths))
    errands.finish()
    assert all(path.read_bytes() == (tmp_path / "at-once" / path.name).read_bytes() for path in paths)


def test_training_goes_on_during_a_write_and_hears_of_its_failure():
    def write():
        may_fail.wait()
        raise OSError("no space")

    errands, may_fail, later = Errands(), threading.Event(), []
    errands.add(write)
    errands.add(lambda: later.append("committed"))
    errands.start()
    errands.check()
    may_fail.set()
    for ask in (errands.finish, errands.check):
        with pytest.raises(OSError, match="no space"):
            ask()
    assert not later


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("3:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_jobs_memory_limit_counts(tmp_path, monkeypatch, line, folder, limit, used):
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_maxrss=0))
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit).write_text("max\n")
    (tmp_path / folder / limit).write_text("1000000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"{used} 300000000\nfile 500000000\n")
    (tmp_path / "own").write_text(f"2:cpu:/other\n{line}\n")
    assert spare_memory(tmp_path, tmp_path / "own") == 700e6
