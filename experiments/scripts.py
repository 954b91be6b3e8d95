"""Import a training script, build on one, and say what its code is."""

import hashlib
import re
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BUILT_ON: dict[Path, Any] = {}  # by the file that called `build_on`, the script that it changed


def import_script(path: Path) -> Any:
    """A new import of the file as it is now. That starts nothing."""
    if not path.is_file():
        sys.exit(f"There is no script {path}")
    sys.path.insert(0, str(path.parent))  # as when it is run
    script = ModuleType(f"script_{uuid.uuid4().hex}")
    script.__file__, sys.modules[script.__name__] = str(path), script
    exec(compile(path.read_bytes(), path, "exec"), vars(script))
    script = BUILT_ON.pop(path.resolve(), script)
    if not hasattr(script, "parse_flags"):
        sys.exit(f"{path} is no copy of one of the scripts, and does not call build_on")
    return script


def build_on(name: str, file: str) -> Any:
    """An import of the script `name` for `file` alone, which may replace its classes.

    Its runs take the name of `file`, and their code is that of both. See rivals.py.
    """
    path = Path(file).resolve()
    script = BUILT_ON[path] = import_script(beside_or_ours(path, name))
    code = code_of(path, script)
    for helper in code.keys() - {path.name, name, "oni.py"}:  # as the script checks its own
        loaded = getattr(sys.modules.get(Path(helper).stem), "__spec__", None)
        if loaded and vars(loaded).setdefault("code", code[helper]) != code[helper]:
            sys.exit(f"{helper} has changed since it was imported: restart Python")
    script.SCRIPT, script.DIGEST = path, digest("".join(code.values()))
    return script


def beside_or_ours(path: Path, name: str) -> Path:
    return path.with_name(name) if path.with_name(name).exists() else ROOT / name


def code_of(path: Path, script: Any) -> dict[str, str]:
    """The text of each file that a run's digest covers, by name and in the digest's order."""
    code = {}
    for top in (path, Path(script.__file__)):  # they differ if one builds on the other
        files = [top, beside_or_ours(top, "oni.py")]
        for file in files:  # the list grows
            code[file.name] = file.read_text("utf-8")
            lines = re.findall(r"(?m)^ *(?:from \w+|import [\w, ]+)", code[file.name])
            imports = re.split("[ ,]", " ".join(lines))
            beside = sorted(file.parent.glob("*.py"))
            files += [x for x in beside if x.stem in imports and x not in files]
    return code


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
