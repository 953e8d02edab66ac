"""For how long a checkpoint holds training up, and how long it takes to reach the disk."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.launch import COIN, MODEL, hardware, launch

_EVERY, _CHECKPOINTS = 3, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--prompts", type=int, default=8, help="a step; with fewer, the next update comes sooner")
    arguments = parser.parse_args()
    settings = [
        f"actor.path={arguments.model}",
        COIN,
        f"dataset.train_bs_n_seqs={arguments.prompts}",
        "ppo.gen.max_new_tokens=32",
    ]
    settings += [f"exp_ctrl.save_freq_steps={_EVERY}", f"exp_ctrl.total_train_steps={_EVERY * _CHECKPOINTS + 2}"]
    settings += ["actor.bf16=null"]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        run = launch(Path(scratch), "t", *settings)
        log = (run.directory / "logs" / "trainer-0.log").read_text()
    print(f"A model and a recovery checkpoint of {arguments.model}, on {hardware()}")
    writes, rests = (
        [float(line.split()[-2]) for line in log.splitlines() if words in line]
        for words in ("Wrote a checkpoint", "Copied a checkpoint's rest")
    )
    for row, write, rest in zip(run.steps[_EVERY - 1 :: _EVERY], writes, rests or [0] * len(writes), strict=True):
        held = row["save_seconds"] + rest
        print(f"step {row['step']}: held up {held:.2f} s, written in {write:.2f} s ({held / write:.1%})")


if __name__ == "__main__":
    main()
