"""Carry out runs, as processes on this machine or as a Slurm job array."""

import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from experiments import scripts
from experiments.folders import open_stored
from experiments.scripts import ROOT


@dataclass
class Job:
    script: Path
    code: dict[str, str]  # the text of its files, as they were at the launch
    flags: list[str]  # with --resume: the same words start, continue or extend the run
    args: dict[str, Any]  # as the script resolves them
    folder: Path
    replay_bytes: int  # when it is as full as it will get
    drop_checkpoint: bool

    def __post_init__(self) -> None:
        self.digest = scripts.digest("".join(self.code.values()))
        self.frozen = self.folder.parent / ".code" / self.digest / self.script.name
        self.log = self.folder / "log.txt"
        self.device = self.args["device"].strip().lower().replace("gpu", "cuda")

    def freeze_code(self) -> None:
        """The copy that trains, so that an edit reaches no run that has yet to start or resume."""
        self.frozen.parent.mkdir(parents=True, exist_ok=True)
        for name, text in self.code.items():
            partial = self.frozen.with_name(f"{os.getpid()}.partial")
            partial.write_text(text, "utf-8")
            partial.replace(self.frozen.with_name(name))

    def is_finished(self) -> bool:
        """A longer run counts: it holds this one."""
        return open_stored(self.folder / "model.pt").get("step", 0) >= self.args["total_timesteps"]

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
        sys.argv = [str(self.frozen), *self.flags]
        sys.path[:0] = [str(self.frozen.parent), str(self.script.parent)]
        runpy.run_path(str(self.frozen), run_name="__main__")
        self.tidy()

    def checkpoint(self) -> Any:
        """submitit requeues a job at its time limit only if it has this method."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def start(job: Job, gpu: int | None) -> "subprocess.Popen[bytes]":
    """The script's own folder is on the path for the packages in it, and ours for build_on."""
    paths = [str(job.script.parent), os.getenv("PYTHONPATH"), str(ROOT)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    words = [sys.executable, str(job.frozen), *job.flags]
    if gpu is not None:
        words += ["--device", f"cuda:{gpu}"]
        # dm_control renders on the first GPU unless told, and ignores CUDA_VISIBLE_DEVICES.
        visible = os.getenv("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
        is_renumbered = all(map(str.isdigit, visible))
        env.setdefault("MUJOCO_EGL_DEVICE_ID", visible[gpu] if is_renumbered else str(gpu))
    with job.log.open("a") as log:
        return subprocess.Popen(words, stdout=log, stderr=log, env=env)


def locally(jobs: list[Job], at_once: int, gpus: int) -> Generator[list[Job], None, None]:
    """Yields the jobs that have just ended, twice a second. Closing it stops those that live."""
    waiting = list(jobs)
    live: dict[subprocess.Popen[bytes], tuple[Job, int]] = {}
    try:
        while waiting or live:
            for job in waiting[:]:
                if len(live) < at_once and not job.is_live():
                    gpu = min(range(gpus), key=[x for _, x in live.values()].count, default=0)
                    spread = gpus > 1 and job.device in ("auto", "cuda")
                    live[start(job, gpu if spread else None)] = job, gpu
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


def in_the_queue(jobs: list[Job]) -> Iterator[tuple[Job, str, int]]:
    """Those that an earlier launch has submitted, with the digest and length that it asked for."""
    for job in jobs:
        asked, record = job.folder / "slurm-launch", job.folder / "slurm-job"
        if asked.exists() and record.exists():
            digest, steps = asked.read_text().split()
            differs = (digest, int(steps)) != (job.digest, job.args["total_timesteps"])
            if differs and record.read_text() in queued():
                yield job, digest, int(steps)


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
            (job.folder / "slurm-launch").write_text(f"{job.digest} {job.args['total_timesteps']}")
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
    began = time.monotonic()
    while jobs or waiting:
        try:
            with ThreadPoolExecutor() as thread:  # so that Ctrl-C waits until each id is recorded
                waiting |= thread.submit(submit, jobs, logs, options).result() if jobs else {}
        except (subprocess.CalledProcessError, RuntimeError) as error:  # no Slurm, or it refused
            sys.exit(f"Cannot submit to Slurm: {getattr(error, 'stderr', error)}".strip())
        time.sleep(min(60, 1 + (time.monotonic() - began) / 20))  # go easy on a shared scheduler
        ended = []
        with suppress(subprocess.CalledProcessError):  # a busy scheduler times out now and then
            ended = [waiting.pop(x) for x in sorted(set(waiting) - queued())]
        # An earlier launch's job may have been a shorter one: ours follows it.
        jobs = [job for job, ours in ended if not ours and not job.is_finished()]
        yield [job for job, _ in ended if job not in jobs]
