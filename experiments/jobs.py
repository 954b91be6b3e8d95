"""Carry out runs, as processes on this machine or as a Slurm job array."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

ROOT = Path(__file__).resolve().parent.parent
THREADS = os.getenv("OMP_NUM_THREADS", "1")


@dataclass
class Run:
    script: str
    flags: list[str]  # with --resume, so that the same command starts, continues or extends it
    folder: Path
    steps: int
    replay_bytes: int  # when it is as full as it will get
    drop_checkpoint: bool
    log: Path

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(ROOT / f"{self.script}.py"), *self.flags]

    def is_finished(self) -> bool:
        """A longer run counts: it holds this one."""
        model = self.folder / "model.pt"
        try:
            return importlib.import_module(self.script).read(model)["step"] >= self.steps
        except SystemExit:  # absent, or damaged: then the script says so, in the run's log
            return False

    def last_step(self) -> int:
        """That of the last evaluation in the log."""
        text = self.log.read_text("utf-8", "replace") if self.log.exists() else ""
        return int(["0", *re.findall(r"^Step ([\d,]+):", text, re.M)][-1].replace(",", ""))

    def tidy(self) -> None:
        """A checkpoint goes only if no run, of whatever length, still needs it."""
        if self.drop_checkpoint and self.is_finished():
            script = importlib.import_module(self.script)
            planned = script.read(self.folder / "args.json")["args"]["total_timesteps"]
            if script.read(self.folder / "model.pt")["step"] == planned:
                (self.folder / "checkpoint.pt").unlink(missing_ok=True)

    def __call__(self) -> None:
        """A Slurm job. It trains in submitit's process, which must get the signal to requeue."""
        script = importlib.import_module(self.script)
        script.train(script.parse_flags(self.flags))
        self.tidy()

    def checkpoint(self) -> Any:
        """submitit requeues a job at its time limit only if it has this method."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def locally(runs: list[Run], jobs: int) -> Generator[list[Run], None, None]:
    """Yields the runs that have just ended, twice a second. Closing it stops those that live."""
    waiting = list(runs)
    live: dict[subprocess.Popen[bytes], tuple[Run, filelock.BaseFileLock]] = {}
    try:
        while waiting or live:
            for run in waiting[:]:
                if len(live) == jobs:
                    break
                run.folder.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(run.folder / ".launch.lock", timeout=0)
                try:
                    lock.acquire()
                except filelock.Timeout:
                    continue  # another launch is training it: come back when that is over
                with run.log.open("a") as log:
                    env = os.environ | {"OMP_NUM_THREADS": THREADS}
                    live[subprocess.Popen(run.command, stdout=log, stderr=log, env=env)] = run, lock
                waiting.remove(run)
            time.sleep(0.5)
            ended = [live.pop(process) for process in list(live) if process.poll() is not None]
            for run, held in ended:
                run.tidy()
                held.release()
            yield [run for run, _ in ended]
    finally:
        with ExitStack() as stack:  # which waits for each
            for process in live:
                stack.enter_context(process).terminate()


def queued() -> set[str]:
    """The ids of the user's jobs that wait or run. Unlike sacct, every cluster has squeue."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def on_slurm(runs: list[Run], logs: Path, **resources: Any) -> Generator[list[Run], None, None]:
    """Like `locally`, but closing it leaves the jobs be. A run in the queue is not sent again."""
    import submitit  # here, so that only a cluster needs it

    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=100)
        setup = [f"export PYTHONPATH={shlex.quote(str(ROOT))}:$PYTHONPATH"]
        setup += [f"export OMP_NUM_THREADS={shlex.quote(THREADS)}"]
        executor.update_parameters(setup=setup, stderr_to_stdout=True, **resources)
        for folder in [logs, *(run.folder for run in runs)]:
            folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(logs / ".lock"):  # or two launches could both submit a shared run
            live, records = queued(), {run.folder: run.folder / "slurm-job" for run in runs}
            ids = {folder: path.read_text() for folder, path in records.items() if path.exists()}
            new = [run for run in runs if ids.get(run.folder) not in live]
            for run, job in zip(new, executor.submit_array(new), strict=True):
                ids[run.folder] = job.job_id
                records[run.folder].write_text(job.job_id)
    except subprocess.CalledProcessError as error:
        sys.exit(f"Cannot reach Slurm: {error.stderr.strip()}")
    except RuntimeError as error:  # submitit's own: no Slurm here, or sbatch refused
        sys.exit(f"Cannot submit to Slurm: {error}")
    arrays = " ".join(sorted({ids[run.folder].split("_")[0] for run in runs}))
    print(f"Submitted {len(new)} to Slurm, where {len(runs) - len(new)} were already.", end=" ")
    print(f"They outlive this command; to stop them: scancel {arrays}", flush=True)

    waiting = {ids[run.folder]: run for run in runs}
    for job_id, run in waiting.items():
        run.log = logs / f"{job_id}_0_log.out"
    start = time.monotonic()
    while waiting:
        time.sleep(min(60, 1 + (time.monotonic() - start) / 20))  # go easy on a shared scheduler
        try:
            live = queued()
        except subprocess.CalledProcessError:  # a busy scheduler times out now and then
            continue
        yield [waiting.pop(job_id) for job_id in list(waiting) if job_id not in live]
