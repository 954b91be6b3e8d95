"""`experiments.load`: from folders and CSVs to one table, in which nothing is mixed."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, curves, interrupted, short
from made_up import BREAKOUT, page, rows, run, same, saved, store, table

import dqn_oni_minatar as dqn
from experiments import grid, load
from experiments.grid import ASTERIX, PLAIN, SEAQUEST


def returns(found):
    return dict(found[["frames", "value"]].to_numpy())


def test_every_tag_of_a_real_run_is_read_as_tensorboard_reads_it(finished):
    wanted = curves(finished)
    found = load(str(finished), [*wanted])
    assert set(found.tag) == set(wanted)
    for tag, points in found.groupby("tag"):
        assert returns(points) == pytest.approx(dict(wanted[tag]), rel=1e-5)
    assert set(found.variant) == {"ONI[-2], T=1"} and set(found.env_id) == {ASTERIX}


def test_a_tag_is_found_among_any_number_of_others_and_not_in_a_longer_name():
    tags = {"diagnostics/stable_rank": {100: 7, 150: 8}}
    store("a", [1, 2], tags=tags | {f"diagnostics/stable_rank/{i}": {100: i} for i in range(80)})
    assert returns(load("runs", [*tags])) == {100: 7, 150: 8}
    assert returns(load("runs", [], at_evaluations=[*tags])) == {100: 7}


@pytest.mark.parametrize(
    "old, new", [(np.float32(2).tobytes(), b"AAAA"), (b"\x10\xc8\x01", b"\xff" * 3)]
)
def test_a_torn_or_damaged_record_is_passed_over(old, new):
    store("a", [1, 2, 3, 4])
    [path] = Path("runs/a").glob("events*")
    path.write_bytes(path.read_bytes().replace(old, new)[:-3])
    assert returns(load("runs")) == {100: 1, 300: 3}


def test_a_run_is_unfinished_until_its_model_says_otherwise(finished):
    stored = finished / "args.json"  # as an extension leaves it that was stopped at once
    stored.write_text(stored.read_text().replace("1230", "30000"))
    assert set(load(finished).planned_frames) == {0}
    (finished / "model.pt").unlink()
    assert "Unfinished: MinAtar Asterix" in page(finished)
    assert set(load(finished).planned_frames) == {30_000}


def test_a_shortened_run_is_scored_to_its_models_step():
    settings = {"eval_frequency": 200, "checkpoint_frequency": 0, "resume": True}
    interrupted(short("run", **settings), after=900)
    found = load(dqn.train(short("run", total_timesteps=500, **settings)))
    assert list(found.frames) == [200, 400]
    assert set(found.planned_frames) == {0} and set(found.length) == {500}


def test_linked_folders_are_read_once_and_what_cannot_be_read_is_named():
    for seed in (1, 2, 3):
        store(f"s{seed}", [seed], seed=seed)
    Path("runs/s3").rename("elsewhere")
    links = {"s3": "elsewhere", "loop": "runs", "again": "runs/s1", "gone": "no"}
    for name, target in links.items():
        Path("runs", name).symlink_to(Path(target).absolute())
    store("bad", [1])
    Path("runs/bad/args.json").write_text("{")
    text = page()
    assert rows(text)["ONI[-2], T=1"][0].startswith("seeds: 3,")
    assert "runs/gone is a broken link" in text and "runs/bad: its args.json is damaged" in text
    assert len(load(["runs", "runs/s1", "runs/s2/args.json"])) == 3


@pytest.mark.parametrize("name", sorted(x.name for x in (ROOT / "tests/data").iterdir()))
def test_a_run_of_an_earlier_format_is_reported(name):
    found = load(ROOT / "tests/data" / name, "charts/episodic_length")
    assert returns(found) == dict(curves(ROOT / "tests/data" / name)["charts/episodic_length"])
    assert "seeds: 1" in page(ROOT / "tests/data" / name, tag=["charts/episodic_length"])


# Never mixed


@pytest.mark.parametrize("longer", [[1, 2, 3, 4], [5, 6, 7, 8]])
def test_runs_of_different_code_are_different_variants(longer):
    store("a", [1, 2], {"digest": "a"})
    store("b", longer, {"digest": "b"})
    store("c", [9], {"digest": "a+b"}, seed=2)
    found = load("runs").groupby("variant").value.agg(list).to_dict()
    assert found == {
        f"ONI[-2], T=1, code {x}": y for x, y in [("a", [1, 2]), ("b", longer), ("a+b", [9])]
    }
    assert "Different code" in (text := page()) and "Mixed: " in text


def test_with_same_code_records_merge_only_if_they_are_one_run():
    store("a", [1, 2], {"digest": "a"})
    store("b", [1, 2, 3], {"digest": "b"})
    store("c", [9], {"digest": "b"}, first=7, seed=2)
    store("d", [5, 6], {"digest": "a"}, seed=2)
    notes = []
    found = load("runs", same_code=True, note=notes.append)
    assert found.groupby("seed").value.agg(list).to_dict() == {1: [1, 2, 3], 2: [9]}
    assert found.variant.nunique() == 1 and "runs/c and runs/d share no evaluation" in notes[0]
    store("e", [1, 7], {"digest": "c"})
    with pytest.raises(SystemExit, match="runs/b and runs/e hold different results"):
        load("runs", same_code=True)


def test_with_same_code_a_new_flag_parts_runs_only_when_it_is_used():
    def about(default, digest):
        return {"script": "mine.py", "digest": digest, "defaults": {"double": default}}

    def found():
        return load("runs", same_code=True).groupby("settings").value.mean().to_dict()

    store("a", [1], {"script": "mine.py", "digest": "a"}, seed=1)
    store("b", [2], about(False, "b"), seed=2, double=False)
    store("c", [3], about(False, "b"), seed=3, double=True)
    assert found() == {"script=mine.py": 1.5, "double=True script=mine.py": 3}
    store("d", [5], about(True, "c"), seed=4, double=True)  # the default has changed
    assert found()["double=True script=mine.py"] == 4


def test_a_reference_within_your_folder_is_not_also_yours():
    store("old/a", [1], seed=1)
    store("b", [5], seed=2)
    found = load("runs", reference="runs/old")
    assert dict(found[["source", "value"]].to_numpy()) == {"": 5, "reference": 1}


def test_an_extended_runs_earlier_end_is_no_hole_in_the_others():
    lines = run(ASTERIX, PLAIN, 1, [1, 2, 3], 300) + run(ASTERIX, PLAIN, 1, [7], 130)
    assert set(table(lines + run(ASTERIX, PLAIN, 2, [1, 2, 3, 4], 400)).hole) == {""}


def test_many_settings_give_a_short_name_that_no_other_variant_has():
    small = {"batch_size": 8, "hidden_dim": 16, "conv_channels": 4, "buffer_size": 400}
    store("paper", [1])
    for i, gamma in enumerate([0.5, 0.9, 0.99]):
        store(f"small{i}", [2], gamma=gamma, **small)
    names = set(load("runs").variant)
    assert len(names) == 4 and max(map(len, names)) < 56
    assert sum("gamma=0.5" in name for name in names) == 1 and "hidden_dim=16" in page()


# Games' names


@pytest.mark.parametrize(
    "mine, typed",
    [(BREAKOUT, "breakout"), ("BreakoutNoFrameskip-v4", "Breakout"), ("hopper-hop", "hopper_hop")],
)
def test_a_references_game_is_read_as_env_id_reads_it(mine, typed):
    found = table(run(mine, PLAIN, 1, [1]), run(typed, PLAIN, 1, [2], 100))
    assert list(found.env_id) == [mine] * 2


def test_a_name_that_fits_two_of_your_games_or_none_is_told():
    mine = run(BREAKOUT, PLAIN, 1, [1]) + run("BreakoutNoFrameskip-v4", PLAIN, 1, [1])
    with pytest.raises(SystemExit, match=f"BreakoutNoFrameskip-v4 or {BREAKOUT}"):
        table(mine, run("breakout", PLAIN, 1, [2], 100))
    theirs = saved(run("brakeout", PLAIN, 1, [2], 100), "theirs.csv")
    assert "none of yours: brakeout" in page(saved(mine, "mine.csv"), reference=(theirs,))


def test_a_minatar_report_imports_no_other_script():
    store("a", [1], {"script": "mine.py"})
    code = f"""if True:
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from experiments import report
        report.report(reference=(report.Path({str(ROOT)!r}, "experiments/results"),))
        files = [getattr(x, "__file__", None) or "" for x in list(sys.modules.values())]
        assert not [x for x in files if x.endswith(("_atari.py", "_dmc.py"))]"""
    subprocess.run([sys.executable, "-c", code], check=True)


# CSVs

CLEAN = f"env_id,agent,seed,frames,eval_return\n{ASTERIX},plain,1,1125000,1234.5\n"


def test_format_1s_sweep_names_its_rate_in_the_agent():
    Path("a.csv").write_text(f"{CLEAN}{SEAQUEST},oni-2_T1_lr1e-05,1,5,1")
    found = load("a.csv").iloc[1]
    assert grid.Part(found.agent, found.settings) == grid.ONI_SWEEP[0]


def test_format_2s_variants_by_digest_are_read_as_variants_by_code():
    lines = []
    for code, value in ("a", 1), ("b", 2):
        about = {"settings": f"gamma=0.9 script_digest={code}", "script_digest": f"sha256:{code}"}
        lines += run(ASTERIX, PLAIN, 1, [value], **about)
    found = table(lines)[["settings", "code", "value"]]
    assert found.to_numpy().tolist() == [["gamma=0.9", "a", 1], ["gamma=0.9", "b", 2]]


def test_a_csv_has_normalized_scores():
    found = load(saved(run(ASTERIX, PLAIN, 1, [0.49, 78.9]), "a.csv"), "eval/normalized_score")
    assert list(found.value) == pytest.approx([0, 100])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "My runs,,,,\n\n" + CLEAN.upper().replace(",", ", ") + ",,,,\n\n",
        CLEAN.replace("1125000", '"1,125,000"').replace(",1,", ",1.0,"),
        "".join(f"{i},{line}\n" for i, line in zip(["", 0], CLEAN.splitlines(), strict=True)),
    ],
)
def test_a_csv_saved_by_a_spreadsheet_reads_the_same(text):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(text.encode())
    same(load("saved.csv"), load("clean.csv"))


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("1125000", "1.13E+06").encode(), "line 2: frames is '1.13E"),
        (CLEAN.replace("1234.5", '"1,234"').encode(), "line 2: eval_return is '1,234'"),
        (CLEAN.replace(",", ";").replace("1234.5", "2.194").encode(), "eval_return is '2.194'"),
        (CLEAN.replace("1234.5", "").encode(), "line 2: eval_return is ''"),
        (CLEAN.replace("1234.5", "1234,5").encode(), "fields in line 2"),
        (CLEAN.replace("seed", "run").encode(), "0 columns named seed"),
        ((CLEAN + f"{ASTERIX},plain,1,1125000,7").encode(), "line 3: an earlier line"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"", "no line names the columns"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(content, message):
    Path("saved.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        load("saved.csv")


def test_the_documented_figure_of_ones_own_is_drawn(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    Path("experiments").symlink_to(ROOT / "experiments")
    for seed in (1, 2):
        for double in (True, False):
            about = {"script": "my_dqn.py", "defaults": {"double": False}}
            store(f"{seed}{double}", [seed, math.pi], about, seed=seed, double=double)
    text = (ROOT / "docs/experiments.md").read_text("utf-8")
    [code] = re.findall(r"```python\n(.*?)```", text, re.S)
    exec(code, names := {})
    assert len(names["axes"].get_legend().get_texts()) == 2 and any(Path().glob("*.pdf"))
