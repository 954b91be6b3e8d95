"""The command that trains the runs of a script or of an experiment. Running it again is safe.

    python experiments/launch.py my_dqn.py --vary gamma=0.9,0.99 --vary oni=true,false
    python experiments/launch.py minatar --jobs 2
    python experiments/launch.py dmc --slurm --partition gpu --jobs 12 --drop-checkpoints

Any flag that is not listed here goes to the script.
"""

import math
import re
import shlex
import shutil
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import grid, jobs
from experiments.cli import command
from experiments.events import RETURN, Events
from experiments.jobs import Job
from experiments.plan import Options, check_code, check_length, plan
from experiments.scripts import ROOT

SBATCH_NAMES = ("partition", "account", "qos", "constraint")  # options that go as they are


def check_room(options: Options, todo: list[Job], at_once: int) -> None:
    """Each live run has its replay in memory and, while it replaces a checkpoint, twice on disk."""
    live = sum(sorted(job.replay_bytes for job in todo)[-at_once:])
    kept = live if options.drop_checkpoints else sum(job.replay_bytes for job in todo)
    stored = sum(path.stat().st_size for job in todo for path in job.folder.glob("checkpoint.pt"))
    needed = max(0, kept + live - stored) if todo[0].args["checkpoint_frequency"] else 0
    options.runs.mkdir(parents=True, exist_ok=True)
    free, memory = shutil.disk_usage(options.runs).free, psutil.virtual_memory().total
    disk = f"Checkpoints need about {needed / 1e9:,.1f} GB more, and {free / 1e9:,.1f} GB is free"
    if needed > free:
        sys.exit(
            f"{disk} in {options.runs}: use --drop-checkpoints with few --jobs, or other --runs"
        )
    if live > memory and not options.slurm:
        sys.exit(
            f"--jobs {at_once} needs {live / 1e9:,.1f} GB of memory, of {memory / 1e9:,.1f} GB"
        )
    print(disk)


def slurm_options(options: Options, todo: list[Job]) -> dict[str, Any]:
    """An option of the user's replaces ours of the same kind."""
    pairs = [word.lstrip("-").partition("=") for word in chain(*options.sbatch)]
    theirs = {name.replace("-", "_"): value or True for name, _, value in pairs}
    kinds = {re.sub("_per_.*", "", name) for name in theirs}
    kinds |= {"gpus"} if "gpu" in str(theirs.get("gres")) else set()
    device, args = todo[0].device, todo[0].args
    is_light = args["env_id"].startswith("MinAtar") and not args.get("compile")
    gpus = not is_light if device == "auto" else device != "cpu"
    ours = {
        "job_name": f"oni-{Path(options.name).stem}",
        **{name: getattr(options, name) for name in SBATCH_NAMES},
        "gpus_per_node": int(gpus) if options.gpus is None else options.gpus,
        "cpus_per_task": options.cpus or max(2, args["threads"]),
        "mem": f"{options.mem_gb or math.ceil(max(job.replay_bytes for job in todo) / 1e9) + 8}G",
        "time": options.minutes or 24 * 60,
        "requeue": True,
    }
    ours = {name: x for name, x in ours.items() if x and re.sub("_per_.*", "", name) not in kinds}
    return {"array_parallelism": options.jobs or len(todo), "additional_parameters": ours | theirs}


def follow(todo: list[Job], endings: Generator[list[Job], None, None]) -> list[Job]:
    """Show progress until all have ended, and return those that failed."""

    def left(job: Job) -> int:
        frames = max(Events(job.folder).points(RETURN), default=0)
        return max(0, job.args["total_timesteps"] - frames // job.args["action_repeat"])

    live, failed, total, due = list(todo), [], sum(job.args["total_timesteps"] for job in todo), 0.0
    bar = tqdm(total=total, unit="step", unit_scale=True, disable=None, smoothing=0)
    with bar, closing(endings):
        for ended in endings:
            for job in ended:
                live.remove(job)
                failed += [] if job.is_finished() else [job]
                outcome = "Failed" if job in failed else "Finished"
                tqdm.write(f"[{len(todo) - len(live)}/{len(todo)}] {outcome} {job.folder.name}")
            if not bar.disable and (ended or time.monotonic() > due):
                bar.update(total - sum(map(left, live)) - bar.n)
                due = time.monotonic() + 10
    return failed


def launch(options: Options, flags: list[str]) -> None:
    name = options.name if options.name.endswith(".py") else grid.experiment_name(options.name)
    options = replace(options, name=name, runs=options.runs.expanduser().absolute())
    for option in ("jobs", *SBATCH_NAMES, "gpus", "cpus", "mem_gb", "minutes", "sbatch"):
        value, flag = getattr(options, option), "--" + option.replace("_", "-")
        if isinstance(value, int) and value < (least := int(option != "gpus")):
            sys.exit(f"{flag} must be at least {least}, not {value}")
        if value not in (None, ()) and option != "jobs" and not options.slurm:
            sys.exit(f"{flag} is for a cluster: add --slurm")
    planned = plan(options, flags)
    if options.dry_run:
        return print(
            *(shlex.join([sys.executable, str(job.script), *job.flags]) for job in planned),
            sep="\n",
        )

    todo = [job for job in planned if not job.is_finished()]
    print(f"{len(planned)} runs in {options.runs}, {len(planned) - len(todo)} of them finished")
    for job in planned:
        job.tidy()
    if todo:
        at_once = options.jobs or (len(todo) if options.slurm else 1)
        check_room(options, todo, at_once)
        todo[0].freeze_code()
        if not options.slurm:
            print(f"Each run prints to the {todo[0].log.name} in its folder")
        if options.slurm:
            for job, digest, steps in jobs.in_the_queue(todo):
                check_code(options, job, job.folder, digest)
                check_length(options, job, steps)
            endings = jobs.on_slurm(todo, options.runs / "slurm", slurm_options(options, todo))
        else:
            gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
            endings = jobs.locally(todo, at_once, gpus)
        if failed := follow(todo, endings):
            lines = [f"  {job.folder.name}: see {job.log}" for job in failed]
            sys.exit("\n".join([f"{len(failed)} of {len(planned)} runs failed:", *lines]))
    report = [sys.executable, str(ROOT / "experiments" / "report.py"), str(options.runs)]
    if options.same_code:
        report.append("--same-code")
    print(f"To compare them: {shlex.join(report)}")


if __name__ == "__main__":
    command(lambda: launch(*tyro.cli(Options, description=__doc__, return_unknown_args=True)))
