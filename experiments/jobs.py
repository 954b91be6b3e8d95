"""Carry out runs, as processes on this machine or as a Slurm job array."""

import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from experiments.runs import open_stored
from experiments.variants import ROOT


@dataclass
class Job:
    command: list[str]  # a script, with --resume: the same words start, continue or extend the run
    args: Any  # as the script resolves them, in a form that a node can unpickle
    folder: Path
    replay_bytes: int  # when it is as full as it will get
    drop_checkpoint: bool
    log: Path

    def is_finished(self) -> bool:
        """A longer run counts: it holds this one."""
        return open_stored(self.folder / "model.pt").get("step", 0) >= self.args.total_timesteps

    def is_live(self) -> bool:
        """Whether any process is training it, such as one whose launcher was killed."""
        with suppress(filelock.Timeout), filelock.FileLock(self.folder / ".lock", timeout=0):
            return False
        return True

    def tidy(self) -> None:
        """A checkpoint goes only if no run, of whatever length, still needs it."""
        if self.drop_checkpoint and self.is_finished():
            planned = open_stored(self.folder / "args.json").get("args", {}).get("total_timesteps")
            if open_stored(self.folder / "model.pt")["step"] == planned:
                (self.folder / "checkpoint.pt").unlink(missing_ok=True)

    def __call__(self) -> None:
        """A Slurm job. It trains in submitit's process, which must get the signal to requeue."""
        sys.argv, sys.path[:0] = self.command, [str(Path(self.command[0]).parent)]
        runpy.run_path(self.command[0], run_name="__main__")
        self.tidy()

    def checkpoint(self) -> Any:
        """submitit requeues a job at its time limit only if it has this method."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def locally(jobs: list[Job], at_once: int, gpus: int) -> Generator[list[Job], None, None]:
    """Yields the jobs that have just ended, twice a second. Closing it stops those that live."""
    waiting = list(jobs)
    live: dict[subprocess.Popen[bytes], tuple[Job, int]] = {}
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))  # for oni.py
    try:
        while waiting or live:
            for job in waiting[:]:
                if len(live) < at_once and not job.is_live():
                    gpu = min(range(gpus), key=[x for _, x in live.values()].count, default=0)
                    spread = gpus > 1 and job.args.device.lower() in ("auto", "cuda", "gpu")
                    words = [sys.executable, *job.command, *["--device", f"cuda:{gpu}"] * spread]
                    with job.log.open("a") as log:
                        env = os.environ | {"PYTHONPATH": path}
                        live[subprocess.Popen(words, stdout=log, stderr=log, env=env)] = job, gpu
                    waiting.remove(job)
            time.sleep(0.5)
            ended: list[Job] = []
            for job in [live.pop(x)[0] for x in list(live) if x.poll() is not None]:
                (waiting if job.is_live() else ended).append(job)  # another launch got there first
                job.tidy()
            yield ended
    finally:
        with ExitStack() as stack:  # which waits for each
            for process in live:
                stack.enter_context(process).terminate()


def queued() -> set[str]:
    """The ids of the user's jobs that wait or run. Unlike sacct, every cluster has squeue."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def submit(jobs: list[Job], logs: Path, options: dict[str, Any]) -> dict[str, tuple[Job, bool]]:
    """Each job by its id, and whether it is ours. One that is in the queue is not sent again."""
    import submitit  # here, so that only a cluster needs it

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # for this thread, and for sbatch
    executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
    setup = [f"export PYTHONPATH={shlex.quote(str(ROOT))}:$PYTHONPATH"]
    executor.update_parameters(setup=setup, stderr_to_stdout=True, **options)
    conf = {name: x for name, x in os.environ.items() if name == "SLURM_CONF"}
    # The lock: two launches could both submit a run. clean_env: we may be in a job ourselves.
    with filelock.FileLock(logs / ".lock"), submitit.helpers.clean_env():
        os.environ.update(conf)
        live, records = queued(), {job.folder: job.folder / "slurm-job" for job in jobs}
        ids = {folder: path.read_text() for folder, path in records.items() if path.exists()}
        new = [job for job in jobs if ids.get(job.folder) not in live]
        for job in new:
            job.folder.mkdir(parents=True, exist_ok=True)
        for job, sent in zip(new, executor.submit_array(new), strict=True):
            ids[job.folder] = sent.job_id
            records[job.folder].write_text(sent.job_id)
    arrays = " ".join(sorted({ids[job.folder].split("_")[0] for job in jobs}))
    print(f"Submitted {len(new)} to Slurm, where {len(jobs) - len(new)} were already.", end=" ")
    print(f"They outlive this command; to stop them: scancel {arrays}")
    for job in jobs:
        job.log = logs / f"{ids[job.folder]}_0_log.out"
    return {ids[job.folder]: (job, ids[job.folder] not in live) for job in jobs}


def on_slurm(
    jobs: list[Job], logs: Path, options: dict[str, Any]
) -> Generator[list[Job], None, None]:
    """Like `locally`, but closing it leaves the jobs be."""
    waiting: dict[str, tuple[Job, bool]] = {}
    start = time.monotonic()
    while jobs or waiting:
        try:
            with ThreadPoolExecutor() as thread:  # so that Ctrl-C waits until each id is recorded
                waiting |= thread.submit(submit, jobs, logs, options).result() if jobs else {}
        except (subprocess.CalledProcessError, RuntimeError) as error:  # no Slurm, or it refused
            sys.exit(f"Cannot submit to Slurm: {getattr(error, 'stderr', error)}".strip())
        time.sleep(min(60, 1 + (time.monotonic() - start) / 20))  # go easy on a shared scheduler
        ended = []
        with suppress(subprocess.CalledProcessError):  # a busy scheduler times out now and then
            ended = [waiting.pop(x) for x in sorted(set(waiting) - queued())]
        # An earlier launch's job may have been a shorter one: ours follows it.
        jobs = [job for job, ours in ended if not ours and not job.is_finished()]
        yield [job for job, _ in ended if job not in jobs]
