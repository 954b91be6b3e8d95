"""A variant is a script and its flags. A run is a variant, a game and a seed."""

import hashlib
import importlib.util
import json
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = [ROOT / f"{x}.py" for x in ("dqn_oni_minatar", "dqn_oni_atari", "drqv2_oni_dmc")]
BOOKKEEPING = {  # flags that make no variant
    *("env_id", "seed", "total_timesteps", "run_dir", "resume", "device", "threads", "track"),
    *("checkpoint_frequency", "capture_video"),
}


@dataclass(frozen=True, order=True)
class Variant:
    agent: str = "plain"  # or such as oni-2-3_T1
    settings: tuple[tuple[str, str], ...] = ()  # where else it departs from the paper, by name
    source: str = ""  # or "reference"
    title: str = field(default="", compare=False)

    @property
    def label(self) -> str:
        if match := re.fullmatch(r"oni(-[-\d]+)_T(\d+)", self.agent):
            return f"ONI[{match[1].replace('-', '&-')[1:]}], T={match[2]}"
        return self.title or {"plain": "Plain"}.get(self.agent, self.agent)

    @property
    def flags(self) -> dict[str, str]:
        """What its script must be told."""
        match = re.fullmatch(r"oni(-[-\d]+)_T(\d+)", self.agent)
        oni = (
            {"oni_layers": match[1].replace("-", " -"), "oni_iterations": match[2]} if match else {}
        )
        own = {name: value for name, value in self.settings if name != "script"}
        return {"oni": str(bool(match)), **oni, **own}

    def but(self, **settings: Any) -> "Variant":
        merged = dict(self.settings) | {name: str(x) for name, x in settings.items()}
        return Variant(self.agent, tuple(sorted(merged.items())), self.source, self.title)

    def without(self, name: str) -> "Variant":
        return replace(self, settings=tuple(x for x in self.settings if x[0] != name))


def describe(settings: Any) -> str:
    """As name=value words. They start with a letter, so no spreadsheet takes them for a formula."""
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in settings)


@cache
def load(path: Path) -> Any:
    """A script, imported. That starts nothing."""
    spec: Any = importlib.util.spec_from_file_location(f"script_{digest(str(path))}", path)
    if not spec or not path.is_file():
        sys.exit(f"There is no script {path}")
    sys.path.append(str(path.parent))  # for what it imports from beside itself
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    if not hasattr(script, "parse_flags"):
        sys.exit(f"{path} has no parse_flags: make your edit in a copy of a current script")
    return script


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def text_digest(script: Path) -> str:
    """As a run records it: of the script, and of the oni.py that it imports."""
    oni = next(x for x in (script.with_name("oni.py"), ROOT / "oni.py") if x.exists())
    return digest(script.read_text("utf-8") + oni.read_text("utf-8"))


def stored_form(args: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(args), default=str))


@cache
def defaults(game: str) -> dict[str, Any]:
    """The paper's settings for a game, with its script; nothing for a game that is not ours."""
    for path in SCRIPTS:
        with suppress(SystemExit):
            if (args := load(path).resolve(load(path).Args(game))).env_id.lower() == game.lower():
                return stored_form(args) | {
                    "action_repeat": args.action_repeat,
                    "script": path.name,
                }
    return {}


def identify(args: dict[str, Any], script: str | None, own: dict[str, Any]) -> Variant:
    """A run's variant. `own` has the defaults of the flags that its script has added."""
    positions = "".join(map(str, args.get("oni_layers", ())))
    agent = f"oni{positions}_T{args.get('oni_iterations')}" if args.get("oni") else "plain"
    usual, given = own | defaults(args["env_id"]), args | ({"script": script} if script else {})
    names = set(given) - BOOKKEEPING - {"oni", "oni_layers", "oni_iterations"}
    return Variant(agent).but(**{x: given[x] for x in names if given[x] != usual.get(x, ...)})


def folder_name(game: str, variant: Variant, seed: int, shown: Any = ()) -> str:
    """With the settings that are `shown`, and a digest of them all."""
    settings = dict(variant.settings)
    parts = [settings.get("exp_name"), settings.get("script", "").removesuffix(".py")]
    parts += [game.removeprefix("MinAtar/"), variant.agent, f"seed{seed}"]
    parts += [",".join(f"{name}={settings[name]}" for name in shown if name in settings)]
    parts += [digest(describe(variant.settings))[:8] if settings else ""]
    return "__".join(re.sub(r"[^\w.,=-]+", "_", part)[:40] for part in parts if part)


def frames_per_step(args: dict[str, Any]) -> int:
    return (defaults(args["env_id"]) | args).get("action_repeat", 1)


def full_length(game: str) -> int:
    return defaults(game)["total_timesteps"] * defaults(game)["action_repeat"]


def normalized(game: str, score: Any) -> Any:
    return load(ROOT / defaults(game)["script"]).normalized_score(game, score)


def title(game: str) -> str:
    if game.endswith("NoFrameskip-v4"):
        return f"Atari {game.removesuffix('NoFrameskip-v4')}"
    return game.replace("/", " ").removesuffix("-v0")
