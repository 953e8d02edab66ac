"""How many bytes the delta transport moves in real bf16 training, with every update checked by hash in the server."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.launch import MODEL, hardware, launch

UPDATES = 20


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    settings = [
        "weight_sync.transport=delta",
        "weight_sync.verify_freq_steps=1",
        "actor.bf16=true",
        "actor.optimizer.lr=1e-6",
        "actor.optimizer.lr_scheduler_type=constant",
        "actor.optimizer.beta1=0.9",
        "dataset.train_bs_n_seqs=1",
        "ppo.gen.max_new_tokens=6",
        "max_head_offpolicyness=0",
        "reward.fn=benchmarks.coin:coin",
        "success_rate_lb=0.1",  # so that every step has advantages
        "success_rate_ub=0.9",
        f"exp_ctrl.total_train_steps={UPDATES + 1}",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        run = launch(Path(scratch), "deltas", *settings)
        full = (run.directory / "checkpoints" / f"step-{UPDATES + 1}" / "model.safetensors").stat().st_size
    sizes = [row["update_bytes"] for row in run.steps[1:]]
    print(f"{MODEL} on {hardware()}; least gradient norm {min(row['grad_norm'] for row in run.steps):.2f}")
    print(f"Full weights: {full / 1e6:.1f} MB. Deltas: {min(sizes) / 1e6:.2f} to {max(sizes) / 1e6:.2f} MB.")
    print(f"Over {len(sizes)} updates, {len(sizes) * full / sum(sizes):.0f}x fewer bytes.")


if __name__ == "__main__":
    main()
