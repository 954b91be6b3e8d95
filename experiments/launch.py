"""Train the runs of one of the paper's experiments. Running it again is always safe.

    python experiments/launch.py minatar --jobs 2
    python experiments/launch.py atari --games boxing --seeds 1 --total-timesteps 1M --dry-run
    python experiments/launch.py dmc --slurm --partition gpu --jobs 12 --drop-checkpoints

Any flag that is not listed here goes to the script.
"""

import math
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import psutil
import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import grid, jobs
from experiments.jobs import Run

SBATCH_NAMES = ("partition", "account", "qos", "constraint")  # options that go as they are


@dataclass
class Options:
    name: tyro.conf.Positional[str]
    """minatar-ablation, atari-ablation, minatar, atari, humanoid, dmc, learning-rate, activations
    or control"""
    seeds: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--seed"])] = ("1", "2", "3")
    """1 2 3, 1,2,3 or 1-3"""
    games: Annotated[tuple[str, ...], tyro.conf.arg(aliases=["--game", "--env-id"])] = ()
    """only these of the experiment's games"""
    runs: Path = Path("runs")
    """the folder that holds the runs of all experiments"""
    jobs: int | None = None
    """runs at a time: by default one on this machine, and all on Slurm"""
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
    """by default two"""
    mem_gb: int | None = None
    """by default the largest replay, and 8 more"""
    minutes: int | None = None
    """time limit, by default a day; a job that reaches it is requeued"""
    sbatch: tuple[str, ...] = ()
    """further options of sbatch, such as gres=gpu:a100:1"""


def parse_seeds(words: tuple[str, ...]) -> list[int]:
    seeds: list[int] = []
    for word in " ".join(words).replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        if not match or not 0 < len(span := range(int(match[1]), int(match[2] or word) + 1)) <= 100:
            sys.exit(f"--seeds takes numbers, or ranges of up to 100, such as 1-3; not {word!r}")
        seeds += span
    return list(dict.fromkeys(seeds))


def choose_games(experiment: grid.Experiment, words: tuple[str, ...]) -> list[str]:
    typed = [word for word in ",".join(words).split(",") if word.strip()]
    try:
        chosen = {experiment.script.resolve_env_id(word) for word in typed}
    except SystemExit:
        chosen = None
    if chosen is None or not chosen <= set(experiment.games):
        names = ", ".join(map(grid.title, experiment.games))
        sys.exit(f"--games {shlex.join(words)}: this experiment's games are {names}")
    return [game for game in experiment.games if game in chosen or not chosen]


def folder_name(args: Any) -> str:
    """Runs share a folder exactly when they differ in nothing but length and bookkeeping."""
    agent, settings = grid.identify(asdict(args))
    digest = grid.digest(grid.describe(settings))
    label = re.sub(r"[^\w-]+", "_", args.exp_name)[:40]
    parts = [label, args.env_id.removeprefix("MinAtar/"), agent.name, f"seed{args.seed}", digest]
    return "__".join(filter(None, parts))


def plan(options: Options, flags: list[str]) -> tuple[list[Run], bool]:
    """Seed after seed, so that a figure can be drawn early; and whether they keep checkpoints."""
    experiment = grid.EXPERIMENTS[options.name]
    script, seeds = experiment.script, parse_seeds(options.seeds)
    owned = {"--oni", "--no-oni", "--oni-layers", "--oni-iterations", "--env-id", "--run-dir"}
    owned |= {"--learning-rate"} if experiment.agents[0].learning_rate else set()
    if clash := owned & {word.split("=")[0].replace("_", "-") for word in flags}:
        sys.exit(f"The experiment sets {min(clash)} for each run; for the folder there is --runs")
    given = script.parse_flags(flags)

    runs: dict[int, list[Run]] = {seed: [] for seed in seeds}
    for game in choose_games(experiment, options.games):
        args = script.resolve(replace(given, env_id=game))
        shape = getattr(script.Game, "frame_shape", None) or script.Game(args, 0).frame_shape
        size = min(args.buffer_size, args.total_timesteps) * math.prod(shape)
        for agent in experiment.agents:
            variant = script.resolve(script.parse_flags(["--env-id", game, *agent.flags, *flags]))
            for seed in seeds:
                folder = options.runs / folder_name(replace(variant, seed=seed))
                words = ["--env-id", game, "--seed", str(seed), *agent.flags, *flags]
                words += ["--run-dir", str(folder), "--resume"]
                steps, drop = args.total_timesteps, options.drop_checkpoints
                log = folder / "log.txt"
                runs[seed].append(Run(script.__name__, words, folder, steps, size, drop, log))
    return [run for seed in seeds for run in runs[seed]], given.checkpoint_frequency > 0


def check_room(options: Options, runs: list[Run], at_once: int, checkpoints: bool) -> None:
    """Each live run has its replay in memory and, while it replaces a checkpoint, twice on disk."""
    live = sum(sorted(run.replay_bytes for run in runs)[-at_once:])
    kept = live if options.drop_checkpoints else sum(run.replay_bytes for run in runs)
    stored = sum(path.stat().st_size for run in runs for path in run.folder.glob("checkpoint.pt"))
    needed = max(0, kept + live - stored) if checkpoints else 0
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
    print(disk, flush=True)


def slurm_resources(options: Options, runs: list[Run]) -> dict[str, Any]:
    further = [word.lstrip("-").partition("=") for word in options.sbatch]
    gpus = options.gpus
    if gpus is None:
        by_hand = any(name.startswith(("gres", "gpus")) for name, _, _ in further)
        gpus = 0 if by_hand or grid.EXPERIMENTS[options.name].script is grid.minatar else 1
    return {
        "job_name": f"oni-{options.name}",
        **{name: getattr(options, name) for name in SBATCH_NAMES},
        "gpus_per_node": gpus or None,
        "cpus_per_task": options.cpus or 2,
        "mem": f"{options.mem_gb or math.ceil(max(run.replay_bytes for run in runs) / 1e9) + 8}G",
        "time": options.minutes or 24 * 60,
        "array_parallelism": options.jobs or len(runs),
        "additional_parameters": {"requeue": True} | {n: x or True for n, _, x in further},
    }


def follow(runs: list[Run], endings: Generator[list[Run], None, None]) -> list[Run]:
    """Show progress until all have ended, and return those that failed."""
    live, failed, total = list(runs), [], sum(run.steps for run in runs)
    bar = tqdm(total=total, unit="step", unit_scale=True, disable=None, smoothing=0)
    with bar, closing(endings):
        for ended in endings:
            for run in ended:
                live.remove(run)
                failed += [] if run.is_finished() else [run]
                outcome = "Failed" if run in failed else "Finished"
                tqdm.write(f"[{len(runs) - len(live)}/{len(runs)}] {outcome} {run.folder.name}")
            bar.update(total - sum(max(0, run.steps - run.last_step()) for run in live) - bar.n)
    return failed


def launch(options: Options, flags: list[str]) -> None:
    name, folder = grid.experiment_name(options.name), options.runs.expanduser().absolute()
    options = replace(options, name=name, runs=folder)
    for option in ("jobs", "cpus", "mem_gb", "minutes"):
        if (value := getattr(options, option)) is not None and value < 1:
            sys.exit(f"{'--' + option.replace('_', '-')} must be at least 1, not {value}")
    for option in (*SBATCH_NAMES, "gpus", "cpus", "mem_gb", "minutes", "sbatch"):
        if getattr(options, option) not in (None, ()) and not options.slurm:
            sys.exit(f"{'--' + option.replace('_', '-')} is for a cluster: add --slurm")
    planned, checkpoints = plan(options, flags)
    if options.dry_run:
        for run in planned:
            print(shlex.join([f"OMP_NUM_THREADS={jobs.THREADS}", *run.command]))
        return

    runs = [run for run in planned if not run.is_finished()]
    for run in planned:
        run.tidy()
    print(f"{name}: {len(planned)} runs in {folder}, {len(planned) - len(runs)} of them finished")
    if runs:
        at_once = options.jobs or (len(runs) if options.slurm else 1)
        check_room(options, runs, at_once, checkpoints)
        if options.slurm:
            endings = jobs.on_slurm(runs, folder / "slurm", **slurm_resources(options, runs))
        else:
            endings = jobs.locally(runs, at_once)
        if failed := follow(runs, endings):
            lines = [f"  {run.folder.name}: see {run.log}" for run in failed]
            sys.exit("\n".join([f"{len(failed)} of {len(planned)} runs failed:", *lines]))
    report = [sys.executable, str(jobs.ROOT / "experiments" / "report.py"), str(folder)]
    print(f"To draw the figures: {shlex.join(report)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # kill is as clean as Ctrl-C
    try:
        launch(*tyro.cli(Options, description=__doc__, return_unknown_args=True))
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        sys.exit(f"Cannot go on: {error}")
