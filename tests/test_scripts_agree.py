"""What the scripts share is the same to the letter, so a test of it in one holds for the others."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import SHORT

import dqn_oni_atari as atari
import dqn_oni_minatar as minatar


def source(script):
    return Path(script.__file__).read_text("utf-8")


def test_the_tail_is_the_same_in_all_three():
    [tail] = {source(script).split("are the same to the letter.\n")[1] for script in SHORT}
    assert "checkpoint.pt" in tail


def test_the_dqn_scripts_have_the_same_agent_replay_and_evaluation():
    def shared(script):
        text, names = source(script), ("Agent", "Replay", "evaluate", "train")
        nodes = [node for node in ast.parse(text).body if getattr(node, "name", "") in names]
        return [
            ast.get_source_segment(text, x).replace("IDS[args.env_id]", "args.env_id")
            for x in nodes
        ]

    assert shared(minatar) == shared(atari) and len(shared(atari)) == 4


@pytest.mark.parametrize("script", SHORT)
def test_the_method_is_whole_before_any_regular_expression_lock_or_file(script):
    method = source(script).split("# The method ends here")[0]
    assert "def train(" in method and "eval/episodic_return" in method
    assert not re.search(r"\b(re|filelock|json|zipfile)\.|torch\.(save|load)", method)


@pytest.mark.parametrize("script", SHORT)
def test_every_number_has_its_range_on_its_field(script):
    bare = [x.name for x in fields(script.Args) if x.type in (int, float)]
    assert not bare
