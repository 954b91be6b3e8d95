"""From a launch's options to its runs: which, in which folders, and whether they may go on."""

import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any

import tyro

from experiments import games, grid, scripts, variants
from experiments.folders import open_stored
from experiments.jobs import Job

Words = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]  # a flag that is repeated adds up


@dataclass
class Options:
    name: tyro.conf.Positional[str]
    """a script; or minatar-ablation, atari-ablation, minatar, atari, humanoid, dmc, learning-rate,
    activations, control, rivals or tuning"""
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
    same_code: bool = False
    """go on although earlier runs of a variant had other code: the edit does not change training"""
    extend: bool = False
    """train a script's shorter runs further, although they keep any schedule of their length"""
    dry_run: bool = False
    """print each run's command, and do nothing"""
    slurm: bool = False
    """submit a job array, with the resources below for each job"""
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: int | None = None
    """by default one, but none on the CPU, or for MinAtar without --device cuda or --compile"""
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


def flags_of(part: grid.Part) -> dict[str, str]:
    settings = {name: x for name, x in variants.parse(part.settings).items() if name != "script"}
    return variants.oni_flags(part.agent) | settings


def axes(
    options: Options, flags: list[str], own: dict[str, Any]
) -> dict[str, list[dict[str, str]]]:
    """What the runs differ in: each axis is a list of settings, and the runs are their product."""
    found: dict[str, list[dict[str, str]]] = {}
    if options.name in grid.EXPERIMENTS:
        found["the experiment"] = list(map(flags_of, grid.EXPERIMENTS[options.name].parts))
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
    given = {re.sub("^--(no[-_])?|=.*", "", x).replace("-", "_") for x in flags if x[:2] == "--"}
    names = {setter: set(chain(*settings)) for setter, settings in found.items()}
    for setter, own_names in [*names.items(), ("a flag", given)]:
        for name in own_names:
            if setters.setdefault(name, setter) != setter:
                flag = name.replace("_", "-")
                sys.exit(f"--{flag} is set twice: by {setters[name]} and {setter}")
    return found


def choose_games(options: Options, script: Any) -> list[str]:
    typed = [word for word in ",".join(chain(*options.games)).split(",") if word.strip()]
    chosen = list(dict.fromkeys(script.resolve(script.Args(game)).env_id for game in typed))
    if not (experiment := grid.EXPERIMENTS.get(options.name)):
        return chosen or [script.Args().env_id]
    if not set(chosen) <= set(experiment.games):
        sys.exit(f"--games: this experiment's are {', '.join(map(games.title, experiment.games))}")
    return [game for game in experiment.games if game in chosen or not chosen]


Key = tuple[str, str, str, int]  # a run's game, agent, settings and seed


def key_of(args: dict[str, Any], script: str | None) -> Key:
    return args["env_id"], *variants.identify(args, script, {}), args["seed"]


def launched_before(top: Path, usual: dict[str, Any]) -> dict[Key, dict[Path, Any]]:
    """The folders and args.json of earlier launches. A flag that one lacks counts as `usual`."""
    found: dict[Key, dict[Path, Any]] = defaultdict(dict)
    for marker in sorted([*top.glob("*/log.txt"), *top.glob("*/slurm-job")]):
        if stored := open_stored(marker.with_name("args.json")):
            found[key_of(usual | stored["args"], stored.get("script"))][marker.parent] = stored
    return found


def original(copies: dict[Path, Any]) -> Path | None:
    """Of a run and its backups, the one that is where it was trained."""
    at_home = [x for x in copies if Path(copies[x]["args"].get("run_dir") or "").name == x.name]
    if len(found := at_home or list(copies)) > 1:
        sys.exit(f"{found[0]} and {found[1]} hold the same run: move one out of --runs")
    return found[0] if found else None


def plan(options: Options, flags: list[str]) -> list[Job]:
    """Seed after seed, so that a figure can be drawn early."""
    experiment = grid.EXPERIMENTS.get(options.name)
    path = experiment.script if experiment else Path(options.name).expanduser().resolve()
    seeds = parse_seeds(tuple(chain(*options.seeds or [["1-3"]])))
    script = scripts.import_script(path)
    own, code = vars(script.Args()), scripts.code_of(path, script)
    earlier = launched_before(options.runs, games.stored_form(script.Args()))
    planned: dict[Key, Job] = {}
    differences = axes(options, flags, own).values()
    for game, parts in product(choose_games(options, script), product(*differences)):
        settings = {name: value for part in parts for name, value in part.items()}
        words = ["--env-id", game, *flags]
        for name, value in settings.items():
            words += as_flags(name, value, own[name])
        args = script.resolve(script.parse_flags(words))
        shape = getattr(script.Game, "frame_shape", None) or script.Game(args, 0).frame_shape
        size = min(args.buffer_size, args.total_timesteps) * math.prod(shape)
        stored = games.stored_form(args) | {"action_repeat": args.action_repeat}
        for seed in seeds:
            key = key_of(games.stored_form(replace(args, seed=seed)), path.name)
            new_folder = options.runs / variants.folder_name(*key, shown=settings)
            folder = original(earlier.get(key, {})) or new_folder
            line = [*words, "--seed", str(seed), "--run-dir", str(folder), "--resume"]
            job = Job(path, code, line, stored, folder, size, options.drop_checkpoints)
            planned.setdefault(key, job)  # without ONI, every T is the same run

    job, planned_variants = next(iter(planned.values())), {key[1:3] for key in planned}
    for (game, agent, settings_text, _), copies in earlier.items():
        same_script = games.script_of(game) == games.script_of(job.args["env_id"])
        if same_script and (agent, settings_text) in planned_variants:
            folder = original(copies) or Path()
            check_code(options, job, folder, copies[folder].get("digest", "unknown"))
    for job in planned.values():
        if begun := open_stored(job.folder / "args.json"):
            check_code(options, job, job.folder, begun.get("digest", "unknown"))
            check_length(options, job, begun["args"]["total_timesteps"])
    return [planned[key] for key in sorted(planned, key=lambda key: seeds.index(key[3]))]


def check_code(options: Options, job: Job, folder: Path, digest: str) -> None:
    if digest != job.digest and not options.same_code:
        sys.exit(
            f"{folder} is a run of this variant under other code, so nothing was started. Add "
            "--exp-name NAME for new runs, or --same-code if the edit does not change training. "
            "If the old runs are of no use, remove them"
        )


def check_length(options: Options, job: Job, steps: int) -> None:
    """Our scripts build no schedule from the length. An edit may."""
    is_longer = job.args["total_timesteps"] > steps
    if is_longer and options.name not in grid.EXPERIMENTS and not options.extend:
        sys.exit(
            f"{job.folder} was begun for {steps:,} steps, so nothing was started. Add --exp-name "
            "NAME for new runs, or --extend if no schedule of the script depends on the length"
        )
