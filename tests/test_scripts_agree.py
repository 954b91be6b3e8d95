"""What the scripts share is the same to the letter, so a test of it in one holds for the others."""

import ast
from pathlib import Path

import dqn_oni_atari as atari
import dqn_oni_minatar as minatar
import drqv2_oni_dmc as drq


def definitions(script):
    source = Path(script.__file__).read_text("utf-8")
    lines = source.splitlines()
    return {
        node.name: lines[node.lineno - 1 : node.end_lineno]
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }


def test_the_dqn_scripts_differ_only_in_the_game_and_the_network():
    first, second = definitions(minatar), definitions(atari)
    assert list(first) == list(second)
    differing = {name for name in first if first[name] != second[name]}
    rewritten = {"Args", "QNetwork", "Game", "resolve_env_id", "normalized_score"}
    touched = {"resolve", "replay_bytes", "choose_folder", "log_evaluation", "train"}
    assert differing == rewritten | touched
    for name in touched:
        assert len(set(second[name]) - set(first[name])) <= 2, name


def test_drq_differs_only_where_its_agent_does():
    first, second = definitions(minatar), definitions(drq)
    shared = [name for name in first if name in second]
    assert shared == [name for name in second if name in first]
    differing = {name for name in shared if first[name] != second[name]}
    rewritten = {
        "Args",
        "Agent",
        "Replay",
        "resolve_env_id",
        "Game",
        "evaluate",
        "resolve",
        "learn",
    }
    touched = {
        "log_evaluation",
        "log_statistics",
        "State",
        "replay_bytes",
        "choose_folder",
        "train",
    }
    assert differing == rewritten | touched
    for name in touched:
        assert len(set(second[name]) - set(first[name])) <= 4, name
