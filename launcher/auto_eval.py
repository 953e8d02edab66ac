"""`auto_eval`: an evaluation of its own for each checkpoint.

On Slurm each is a job, and nobody waits for it. Elsewhere each is a process of this launcher, which runs beside the
training if there is room, and otherwise after it.
"""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from arealite.config.load import to_yaml
from arealite.runtime.identity import import_path
from arealite.runtime.job import Job
from arealite.runtime.signals import STOP
from arealite.scores.results import SUMMARY, describe
from arealite.telemetry.console import say
from evaluation.settings import ASK_FOR_A_BOX, repeating, whole_model
from launcher.child import guard, log_tail
from launcher.sites.slurm_tools import SUBMITTED_VARIABLE

_LOOK_SECONDS = 1.0


class AutoEval:
    def __init__(self, job: Job, has_room: bool) -> None:
        self._job, self._has_room, self._looked = job, has_room, 0.0
        self._seen: set[int] = set()
        self._shown: set[int] = set()
        self._running: dict[int, tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]] = {}

    def tend(self) -> None:
        if self._has_room and time.monotonic() - self._looked > _LOOK_SECONDS:
            self._looked = time.monotonic()
            self._look()

    def finish(self) -> None:
        while self._look():
            STOP.check()
            time.sleep(_LOOK_SECONDS / 4)

    def close(self) -> None:
        """What was broken off goes on in the next launch."""
        for step, (process, its_guard) in self._running.items():
            its_guard.communicate()
            process.wait()
            self._seen.remove(step)
        self._running = {}

    def _look(self) -> bool:
        """Whether any is running."""
        for step, (process, its_guard) in list(self._running.items()):
            if process.poll() is not None:
                its_guard.communicate()
                del self._running[step]
                if process.returncode:
                    say(f"auto_eval of step {step} failed.{log_tail(self._log(step))}")
        for step in [0, *self._job.directory.saved_steps()]:
            if (summary := self._out(step) / SUMMARY).exists():
                if step not in self._shown:
                    say(
                        "\n".join(
                            f"auto_eval at step {step}  {line}" for line in describe(json.loads(summary.read_bytes()))
                        )
                    )
                self._shown.add(step)
            elif (
                step not in self._seen
                and len(self._running) < self._most
                and (not step or whole_model(self._job, step).exists())
            ):
                self._start(step)
        return bool(self._running)

    @property
    def _most(self) -> int:
        """Without room beside the training, each needs all the GPUs."""
        return self._job.config.auto_eval_config.max_concurrent_jobs if self._has_room else 1

    def _start(self, step: int) -> None:
        job, options = self._job, self._job.config.auto_eval_config
        config, initial = repeating(job), options.initial_checkpoint_path or job.model.path
        config.actor.path = str(whole_model(job, step)) if step else initial
        config.dataset.valid_paths = [name.strip() for name in options.data_names.split(",")]
        config.dataset.prompt_key = config.dataset.answer_key = None  # a benchmark has columns of its own
        config.dataset.max_prompt_len = job.config.dataset.max_prompt_len
        config.gen_config.max_new_tokens = options.max_gen_tokens or job.fitted.max_new_tokens
        if options.prompt_type:
            config.dataset = dataclasses.replace(config.dataset, prompt_template=ASK_FOR_A_BOX, system_prompt=None)
        if job.config.mode == "ray" and self._has_room:
            config.mode, config.cluster, config.ray_temp_path = "ray", job.config.cluster, job.config.ray_temp_path
        if config.mode == "slurm":  # jobs of one name wait for each other
            lane = f"eval-{job.directory.root.name}-{len(self._seen) % options.max_concurrent_jobs}"
            flags = (config.slurm.extra_args or {}) | {"job-name": lane, "dependency": "singleton"}
            config.slurm = dataclasses.replace(config.slurm, submit=True, extra_args=flags)
            if image := options.eval_job_image:
                config.cluster = dataclasses.replace(
                    config.cluster, gpu_image=image, gpu_infer_image=None, cpu_image=None
                )
            say(f"auto_eval of step {step} is a job of its own, whose results go to {self._out(step)}")
        self._out(step).mkdir(parents=True, exist_ok=True)
        (settings := self._out(step) / "settings.yaml").write_text(to_yaml(config), "utf-8")
        command = [sys.executable, "-P", "-m", "evaluation", "--config", str(settings), f"out={self._out(step)}"]
        environment = {
            name: value for name, value in (os.environ | import_path()).items() if name != SUBMITTED_VARIABLE
        }
        with self._log(step).open("ab") as log:
            its_guard = guard()
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=its_guard.pid
            )
        self._running[step] = process, its_guard
        self._seen.add(step)

    def _out(self, step: int) -> Path:
        return self._job.directory.eval / f"step-{step}-auto"

    def _log(self, step: int) -> Path:
        return self._job.directory.log(f"auto-eval-{step}")
