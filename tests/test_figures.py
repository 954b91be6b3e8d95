"""What is in the pictures."""

import math

import numpy as np
import pytest
from made_up import BREAKOUT, run, seeds, table

from experiments import claims, compare, figures, grid, paper, sheets
from experiments.grid import ASTERIX, ONI, PLAIN, SEAQUEST, Part


def drawn(name, lines, reference=()):
    return paper.draw(table(lines, reference), paper.FIGURES[name])


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def filled(name):
    layout, more = paper.FIGURES[name], dict.fromkeys(sheets.DIAGNOSTICS, 1)
    cells = [(game, part) for game in layout.games for part in layout.parts]
    return [x for i, cell in enumerate(cells) for x in run(*cell, 1, [i, i + 1], **more)]


def test_a_mean_stops_where_a_seed_does_and_the_rest_is_named_outside_the_picture():
    lines = run(ASTERIX, PLAIN, 1, [1, 2, 3], 300) + run(ASTERIX, ONI[1], 1, [5, 5, 5, 5], 400)
    figure, notes = drawn(
        "figure-6", lines + run(ASTERIX, PLAIN, 2, [3, 6], 200, planned_frames=300)
    )
    mean, alone, _, oni = (line.get_xydata().tolist() for line in figure.axes[0].lines)
    assert (mean, alone, oni[-1]) == ([[100, 2], [200, 4]], [[200, 2], [300, 3]], [300, 5])
    assert legend(figure) == ["Plain", "ONI[-2], T=1"] and not figure.texts
    assert notes == [
        "Seeds: 1 or 2. Missing: 4 of 6 curves",
        "Short: MinAtar Asterix to 300 of 5,000,000 frames",
        "Unfinished: MinAtar Asterix, Plain, seed 2, at 200 of 300 frames",
    ]


def test_an_agent_has_one_colour_in_every_panel_and_panels_share_their_axes():
    figure, _ = drawn("figure-3", filled("figure-3"))
    colours = {
        (line.get_ydata()[0], line.get_color()) for axes in figure.axes for line in axes.lines
    }
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 10
    assert len({(axes.get_xlim(), axes.get_ylim()) for axes in figure.axes}) == 1


@pytest.mark.parametrize("count", [10, 25])
def test_every_variant_has_its_own_look_in_the_order_of_its_values(count):
    parts = [Part("plain", f"batch_size={i + 1}") for i in range(count)]
    found = table([x for part in parts for x in seeds(BREAKOUT, part, [1])])
    figure = figures.of_a_game(found, figures.styles_of(found))
    assert legend(figure) == [f"Plain, {part.settings}" for part in parts]
    assert len({(x.get_color(), x.get_marker()) for x in figure.axes[0].lines}) == count


def test_a_reference_is_dashed_and_goes_only_as_far_as_your_runs():
    found = table(run(ASTERIX, PLAIN, 1, [1, 2], 250), run(ASTERIX, PLAIN, 1, range(9), 900))
    found = compare.as_far_as_yours(found)
    mine, theirs = figures.of_a_game(found, figures.styles_of(found)).axes[0].lines
    assert list(theirs.get_xdata()) == [100, 200, 300] and theirs.get_color() == mine.get_color()
    assert (mine.get_linestyle(), theirs.get_linestyle()) == ("-", "--")


@pytest.mark.parametrize("name", paper.FIGURES)
def test_a_legend_names_every_agent_covers_nothing_and_is_whole(name):
    figure, _ = drawn(name, filled(name))
    figure.draw_without_rendering()
    key = figure.legends[0].get_window_extent()
    assert set(legend(figure)) == {part.label for part in paper.FIGURES[name].parts}
    assert not any(key.overlaps(axes.get_tightbbox()) for axes in figure.axes)
    assert all(figure.bbox.contains(*corner) for corner in key.corners())


def test_a_figure_takes_no_run_with_other_settings_or_another_script_and_parts_codes():
    lines = seeds(ASTERIX, PLAIN, [1], script_digest="a") + seeds(
        ASTERIX, PLAIN, [2], script_digest="b"
    )
    for settings in ("", "gamma=0.9", "script=mine.py"):
        lines += seeds(ASTERIX, Part("oni-2_T1", settings), [8])
    figure, _ = drawn("figure-6", lines, seeds(ASTERIX, ONI[1], [7]))
    assert legend(figure) == [
        "Plain, code a",
        "Plain, code b",
        "ONI[-2], T=1",
        "ONI[-2], T=1, reference",
    ]
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [1, 2, 8, 7]


def test_the_sweep_averages_each_run_and_breaks_at_a_missing_rate():
    lines = [x for i in (0, 1, 3) for x in run(SEAQUEST, grid.PLAIN_SWEEP[i], 1, [0, 2 * i])]
    figure, _ = drawn("figure-11-left", lines + run(SEAQUEST, grid.ONI_SWEEP[-1], 1, [5, 5]))
    plain, oni = figure.axes[0].lines
    assert list(plain.get_xdata()) == grid.RATES and oni.get_marker() == "."
    assert list(plain.get_ydata()[:4]) == pytest.approx([0, 1, math.nan, 3], nan_ok=True)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_any_part_of_the_grid_can_be_judged_and_drawn(share):
    rng, sources = np.random.default_rng(0), ([], [])
    cells = {
        (game, x): 0 for own in grid.EXPERIMENTS.values() for game in own.games for x in own.parts
    }
    for game, part in cells:
        for seed in np.flatnonzero(rng.random(2) < share):
            steps, planned = int(rng.integers(1, 4)), int(rng.choice([0, 1000]))
            length = steps * int(rng.choice([100, 130]))
            lines = run(game, part, seed, rng.random(steps), length, planned_frames=planned)
            if rng.random() < 0.2:
                lines = [lines[0] | {"frames": None, "eval_return": None, "planned_frames": 1000}]
            sources[rng.integers(2)].extend(lines)
    found = table(*sources)
    assert len(claims.summary(found))
    for _, game in found.groupby("env_id"):
        assert len(compare.summary(game, game.variant.iloc[0])) == game.variant.nunique()
    assert sum(bool(paper.draw(found, layout)[0]) for layout in paper.FIGURES.values()) > 3


def test_every_figure_shows_its_experiments_runs():
    for name, experiment in grid.EXPERIMENTS.items():
        layouts = [x for x in paper.FIGURES.values() if x.experiment == name]
        shown = {(game, part) for x in layouts for game in x.games for part in x.parts}
        assert {(game, x) for game in experiment.games for x in experiment.parts} <= shown
