"""Train the runs of a script, or of one of the paper's experiments. Running it again is safe.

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
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import psutil
import torch
import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import command, grid, jobs, runs, variants
from experiments.jobs import Job

Words = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]  # a flag that is repeated adds up
SBATCH_NAMES = ("partition", "account", "qos", "constraint")  # options that go as they are


@dataclass
class Options:
    name: tyro.conf.Positional[str]
    """a script; or minatar-ablation, atari-ablation, minatar, atari, humanoid, dmc, learning-rate,
    activations, control or rivals"""
    vary: Words = ()
    """a flag and its values, such as gamma=0.9,0.99; several give every combination"""
    seeds: Annotated[Words, tyro.conf.arg(aliases=["--seed"])] = ()
    """1 2 3, 1,2,3 or 1-3, which is the default"""
    games: Annotated[Words, tyro.conf.arg(aliases=["--game", "--env-id"])] = ()
    """by default the script's own, or all of the experiment's"""
    runs: Path = Path("runs")
    """the folder that holds the runs of all experiments"""
    jobs: int | None = None
    """runs at a time, spread over the GPUs: by default one here, and all on Slurm"""
    drop_checkpoints: bool = False
    """delete a finished run's checkpoint, after which the run cannot be extended"""
    dry_run: bool = False
    """print each run's command, and do nothing"""
    slurm: bool = False
    """submit a job array, with the resources below for each job"""
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: int | None = None
    """by default none for MinAtar, and otherwise one"""
    cpus: int | None = None
    """by default two, or --threads"""
    mem_gb: int | None = None
    """by default the largest replay, and 8 more"""
    minutes: int | None = None
    """time limit, by default a day; a job that reaches it is requeued"""
    sbatch: Words = ()
    """further options of sbatch, such as gres=gpu:a100:1"""


def parse_seeds(words: tuple[str, ...]) -> list[int]:
    seeds: list[int] = []
    for word in " ".join(words).replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        if not match or not 0 < len(span := range(int(match[1]), int(match[2] or word) + 1)) <= 100:
            sys.exit(f"--seeds takes numbers, or ranges of up to 100, such as 1-3; not {word!r}")
        seeds += span
    return list(dict.fromkeys(seeds))


def as_flags(name: str, value: str, default: Any) -> list[str]:
    flag, truth = name.replace("_", "-"), value.lower() in ("true", "yes", "on", "1")
    if not isinstance(default, bool):
        return [f"--{flag}", *(value.split() if isinstance(default, tuple) else [value])]
    if not truth and value.lower() not in ("false", "no", "off", "0"):
        sys.exit(f"--vary {name} takes true or false, not {value!r}")
    return [f"--{flag}" if truth else f"--no-{flag}"]


def axes(
    options: Options, flags: list[str], own: dict[str, Any]
) -> dict[str, list[dict[str, str]]]:
    """What the runs differ in: each axis is a list of settings, and the runs are their product."""
    found: dict[str, list[dict[str, str]]] = {}
    if options.name in grid.EXPERIMENTS:
        found["the experiment"] = [x.flags for x in grid.EXPERIMENTS[options.name].variants]
    for typed in chain(*options.vary):
        name, _, values = (x.strip() for x in typed.partition("="))
        name, listed = name.lstrip("-").replace("-", "_"), [x.strip() for x in values.split(",")]
        if name not in own or name in variants.BOOKKEEPING or not all(listed):
            known = ", ".join(x for x in own if x not in variants.BOOKKEEPING)
            sys.exit(f"--vary takes name=value,value and not {typed!r}; the names are {known}")
        if re.search(r",0\d\d", values):
            sys.exit(f"--vary {typed}: commas part the values, so write 100,000 as 100k")
        found[f"--vary {name}"] = found.get(f"--vary {name}", []) + [{name: x} for x in listed]
    setters = {"run_dir": "--runs", "env_id": "--games", "seed": "--seeds"}
    given = [
        {re.sub("^--(no[-_])?|=.*", "", x).replace("-", "_"): "" for x in flags if x[:2] == "--"}
    ]
    for setter, settings in [*found.items(), ("a flag", given)]:
        for name in {name for x in settings for name in x}:
            if setters.setdefault(name, setter) != setter:
                sys.exit(
                    f"--{name.replace('_', '-')} is set twice: by {setters[name]} and {setter}"
                )
    return found


def choose_games(options: Options, script: Any) -> list[str]:
    typed = [word for word in ",".join(chain(*options.games)).split(",") if word.strip()]
    chosen = list(dict.fromkeys(script.resolve(script.Args(game)).env_id for game in typed))
    if not (experiment := grid.EXPERIMENTS.get(options.name)):
        return chosen or [script.Args().env_id]
    if not set(chosen) <= set(experiment.games):
        sys.exit(
            f"--games: this experiment's are {', '.join(map(variants.title, experiment.games))}"
        )
    return [game for game in experiment.games if game in chosen or not chosen]


def plan(options: Options, flags: list[str]) -> list[Job]:
    """Seed after seed, so that a figure can be drawn early."""
    experiment = grid.EXPERIMENTS.get(options.name)
    path = experiment.script if experiment else Path(options.name).expanduser().resolve()
    script, seeds = variants.load(path), parse_seeds(tuple(chain(*options.seeds or [["1-3"]])))
    own, usual = vars(script.Args()), variants.stored_form(script.Args())

    def key(args: dict[str, Any], name: str | None) -> tuple[str, variants.Variant, int]:
        return args["env_id"], variants.identify(usual | args, name, {}), args["seed"]

    earlier = {}  # the runs of earlier launches, whatever their folders are called
    for marker in sorted([*options.runs.glob("*/log.txt"), *options.runs.glob("*/slurm-job")]):
        if stored := runs.open_stored(marker.parent / "args.json"):
            earlier[key(stored["args"], stored.get("script"))] = marker.parent
    planned: dict[Any, Job] = {}
    differences = axes(options, flags, own).values()
    for game, parts in product(choose_games(options, script), product(*differences)):
        settings = {name: value for part in parts for name, value in part.items()}
        words = ["--env-id", game, *flags]
        words += [x for name in settings for x in as_flags(name, settings[name], own[name])]
        args = script.resolve(script.parse_flags(words))
        shape = getattr(script.Game, "frame_shape", None) or script.Game(args, 0).frame_shape
        plain = SimpleNamespace(
            **variants.stored_form(args) | {"action_repeat": args.action_repeat}
        )
        size = min(args.buffer_size, args.total_timesteps) * math.prod(shape)
        for seed in seeds:
            run = key(variants.stored_form(replace(args, seed=seed)), path.name)
            folder = earlier.get(run) or options.runs / variants.folder_name(*run, shown=settings)
            line = [str(path), *words, "--seed", str(seed), "--run-dir", str(folder), "--resume"]
            job = Job(line, plain, folder, size, options.drop_checkpoints, folder / "log.txt")
            planned.setdefault(run, job)  # without ONI, every T is the same run
    return [planned[run] for run in sorted(planned, key=lambda run: seeds.index(run[2]))]


def check_room(options: Options, todo: list[Job], at_once: int) -> None:
    """Each live run has its replay in memory and, while it replaces a checkpoint, twice on disk."""
    live = sum(sorted(job.replay_bytes for job in todo)[-at_once:])
    kept = live if options.drop_checkpoints else sum(job.replay_bytes for job in todo)
    stored = sum(path.stat().st_size for job in todo for path in job.folder.glob("checkpoint.pt"))
    needed = max(0, kept + live - stored) if todo[0].args.checkpoint_frequency else 0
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
    gpus = not todo[0].args.env_id.startswith("MinAtar") and todo[0].args.device != "cpu"
    ours = {
        "job_name": f"oni-{Path(options.name).stem}",
        **{name: getattr(options, name) for name in SBATCH_NAMES},
        "gpus_per_node": int(gpus) if options.gpus is None else options.gpus,
        "cpus_per_task": options.cpus or max(2, todo[0].args.threads),
        "mem": f"{options.mem_gb or math.ceil(max(job.replay_bytes for job in todo) / 1e9) + 8}G",
        "time": options.minutes or 24 * 60,
        "requeue": True,
    }
    ours = {name: x for name, x in ours.items() if x and re.sub("_per_.*", "", name) not in kinds}
    return {"array_parallelism": options.jobs or len(todo), "additional_parameters": ours | theirs}


def follow(todo: list[Job], endings: Generator[list[Job], None, None]) -> list[Job]:
    """Show progress until all have ended, and return those that failed."""

    def left(job: Job) -> int:
        frames = max(runs.evaluations(job.folder)["eval_return"], default=0)
        return max(0, job.args.total_timesteps - frames // job.args.action_repeat)

    live, failed, total, due = list(todo), [], sum(job.args.total_timesteps for job in todo), 0.0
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
        return print(*(shlex.join([sys.executable, *job.command]) for job in planned), sep="\n")

    todo = [job for job in planned if not job.is_finished()]
    print(f"{len(planned)} runs in {options.runs}, {len(planned) - len(todo)} of them finished")
    text = variants.text_digest(Path(planned[0].command[0]))
    if old := sum(
        runs.open_stored(x.folder / "args.json").get("digest", text) != text for x in planned
    ):
        print(f"{old} were begun with another text of the script or oni.py; --exp-name starts anew")
    for job in planned:
        job.tidy()
    if todo:
        at_once = options.jobs or (len(todo) if options.slurm else 1)
        check_room(options, todo, at_once)
        if options.slurm:
            endings = jobs.on_slurm(todo, options.runs / "slurm", slurm_options(options, todo))
        else:
            endings = jobs.locally(
                todo, at_once, torch.cuda.device_count() * torch.cuda.is_available()
            )
        if failed := follow(todo, endings):
            lines = [f"  {job.folder.name}: see {job.log}" for job in failed]
            sys.exit("\n".join([f"{len(failed)} of {len(planned)} runs failed:", *lines]))
    report = [sys.executable, str(variants.ROOT / "experiments" / "report.py"), str(options.runs)]
    print(f"To compare them: {shlex.join(report)}")


if __name__ == "__main__":
    command(lambda: launch(*tyro.cli(Options, description=__doc__, return_unknown_args=True)))
