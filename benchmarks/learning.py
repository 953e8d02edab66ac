"""Accuracy on the quickstart task: by staleness and loss, or with each kind of trainer."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.launch import hardware, launch

LOSSES = {"decoupled": [], "plain": ["ppo.use_decoupled_loss=false"]}
STUDIES = {
    "staleness": {
        f"{loss} {bound}": [*settings, f"max_head_offpolicyness={bound}"]
        for bound in (0, 2, 8)
        for loss, settings in LOSSES.items()
    },
    "trainers": {
        "lora": ["actor.lora.rank=16", "actor.optimizer.lr=3e-4"],
        "fsdp": ["actor.backend=fsdp"],
        "critic": ["ppo.disable_value=false", "critic.optimizer.lr=2e-5"],
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    print(f"The quickstart on {hardware()}.\n| Run | Seed | First 3 steps | Last 5 steps | Mean staleness | Seconds |")
    for seed in arguments.seeds:
        for name, settings in STUDIES[arguments.study].items():
            with tempfile.TemporaryDirectory() as scratch:
                run = launch(Path(scratch), "study", *settings, f"seed={seed}")
            accuracies, staleness = ([row[key] for row in run.steps] for key in ("accuracy", "staleness_mean"))
            first, last = fmean(accuracies[:3]), fmean(accuracies[-5:])
            print(
                f"| {name} | {seed} | {first:.2f} | {last:.2f} | {fmean(staleness):.1f} | {run.seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
