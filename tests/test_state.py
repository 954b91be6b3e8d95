"""State that an edit adds: after a Ctrl-C and a resume it is exact, refused by name, or noticed."""

import os
from pathlib import Path

import pytest
from helpers import after, assert_same_run, curves, edited, interrupted, load, short, weights

import dqn_oni_minatar as dqn

SETTINGS = {"total_timesteps": 560, "eval_frequency": 280, "resume": True}
OFTEN = "LOG_FREQUENCY = 1_000", "LOG_FREQUENCY = 20"
RATE = 'self.optimizer.param_groups[0]["lr"]'


def lines(indent, text):
    return "\n".join(" " * indent + line for line in text.split("; "))


def on_top(text):
    return after("import oni", text)


def in_the_network(text):
    return ("        positions = nn.", lines(8, text) + "\n        positions = nn.")


def in_the_agent(text):
    return after("        oni.hold(self.target)", lines(8, text))


def in_update(text):
    return after("        self.optimizer.step()", lines(8, text))


def in_the_loop(text):
    return after("                agent.update_target()", lines(12, text))


def in_train(name, value):
    made = after("    replay = Replay(args, game.frame_shape)", f"    {name} = {value}")
    return made, ("replay=replay)", f"replay=replay, {name}={name})")


def zipped(what):
    return [
        in_the_agent(f"self.pairs = list(zip(self.target.{what}, self.online.{what}))"),
        in_update("for old, new in self.pairs:;     old.data.lerp_(new.data, 0.1)"),
    ]


EXACT = {
    "zipped parameters": zipped("parameters()"),
    "zipped views": zipped("state_dict().values()"),
    "a view that becomes a copy": [
        in_the_agent("self.best = self.online.state_dict()"),
        in_update(f'{RATE} = 1e-3 * (1 + self.best["output.bias"].sum().item())'),
        in_the_loop("if step == 150:;     agent.best = copy.deepcopy(agent.online.state_dict())"),
    ],
    "a string": [
        in_the_agent('self.phase = "slow"'),
        in_update(f'{RATE} = 1e-2 if self.phase == "fast" else 1e-4'),
        in_the_loop('if step == 150:;     agent.phase = "fast"'),
    ],
    "numbers on a network": [
        in_the_network("self.gain, self._last = 1.0, 0"),
        ("self.hidden(x).relu()", "self.hidden(x).relu() * self.gain"),
        in_update("self.online._last += 1; self.online.gain = 1 + self.online._last / 100"),
    ],
    "a buffer that is not persistent": [
        in_the_network('self.register_buffer("shift", torch.zeros(()), persistent=False)'),
        ("self.hidden(x).relu()", "self.hidden(x).relu() + self.shift"),
        in_update("self.online.shift += 0.01"),
    ],
    "a frozen layer": [
        in_the_loop("if step == 150:;     agent.online.convs.requires_grad_(False)")
    ],
    "another T": [
        in_the_loop("if step == 150:;     agent.online.hidden.T = agent.target.hidden.T = 3")
    ],
    "an array in train": [
        *in_train("counts", "np.ones(6)"),
        in_the_loop(f"counts[action] += 1; {RATE} = counts.std() / 1e4".replace("self", "agent")),
    ],
    "an array in train that is replaced": [
        *in_train("trace", "np.zeros(())"),
        in_the_loop("trace = np.array(0.999 * trace + action)"),
        in_the_loop(f"{RATE} = float(trace) / 1e6".replace("self", "agent")),
    ],
    "views of an array": [
        in_the_agent("self.tree = np.ones(4); self.leaves = self.tree[2:]"),
        in_update(f"self.leaves += 0.1; {RATE} = self.tree.sum() / 1e4"),
    ],
    "state dicts in a growing list": [
        in_the_agent("self.past = []"),
        in_update("self.past.append(copy.deepcopy(self.online.state_dict()))"),
        in_the_loop(
            "if step % 170 == 0:;     agent.target.load_state_dict(agent.past[step // 40])"
        ),
    ],
    "a set, a namespace and a queue of tuples": [
        on_top("from types import SimpleNamespace"),
        in_the_agent("self.own = SimpleNamespace(seen=set(), last=deque(maxlen=30))"),
        in_update(
            "self.own.last.append((round(loss.item(), 4), batch[1])); "
            f"self.own.seen.add(self.own.last[0][:1]); {RATE} = len(self.own.seen) / 1e5"
        ),
    ],
    "an expanded constant and a recurrent layer": [
        in_the_agent("self.offset = torch.arange(3.0)[:, None].expand(3, 5)"),
        in_the_network("self.cell = nn.LSTM(args.hidden_dim, args.hidden_dim)"),
        ("self.hidden(x).relu()", "self.cell(self.hidden(x))[0]"),
    ],
    "a state dict that is a tuple": [
        on_top(
            "class Draws(python_random.Random):\n"
            "    state_dict = python_random.Random.getstate\n"
            "    load_state_dict = python_random.Random.setstate"
        ),
        in_the_agent("self.draws = Draws(0)"),
        in_update(f"{RATE} = self.draws.random() / 1e3"),
    ],
}


def whole_and_parts(edits):
    """Each start imports the script anew, as a new process would."""
    script = edited(OFTEN, *edits)
    script.train(short("whole", script, checkpoint_frequency=0, **SETTINGS))
    for steps in (290, 250):  # so the second resume is from a checkpoint that a resumed run wrote
        script = edited(OFTEN, *edits)
        interrupted(short("parts", script, **SETTINGS), steps, script)
    assert load("parts/checkpoint.pt")["step"] >= 400
    script = edited(OFTEN, *edits)
    script.train(short("parts", script, **SETTINGS))


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return weights(dqn.train(short(tmp_path_factory.mktemp("unedited"), **SETTINGS)))


@pytest.mark.parametrize("name", EXACT)
def test_exact(name, unedited):
    whole_and_parts(EXACT[name])
    assert_same_run("parts", "whole")
    assert not weights("whole")["output.weight"].equal(unedited["output.weight"])


NOTICED = {
    "a global": [
        on_top("UPDATES = []"),
        in_update(f"UPDATES.append(1); {RATE} = len(UPDATES) / 1e5"),
    ],
    "a closure": [
        in_the_agent("rates = iter(np.linspace(1e-3, 0, 200)); self.rate = lambda: next(rates)"),
        in_update(f"{RATE} = self.rate()"),
    ],
    "a changed flag": [in_the_loop("if step == 150:;     args.gamma = 0.5")],
}


@pytest.mark.parametrize("name", NOTICED)
def test_noticed_once_in_each_resume(name, capsys):
    whole_and_parts(NOTICED[name])
    told = [line for line in capsys.readouterr().out.splitlines() if "differ" in line]
    assert len(told) in (1, 2) and "machine" in told[0] and "state" in told[0]
    assert len(curves("parts")["charts/resume_differs"]) == len(told)
    assert load("parts/model.pt")["args"]["gamma"] == 0.99


def test_a_resume_with_no_loss_to_compare_says_so(capsys):
    for steps, blind in [(400, False), (420, True), (500, False)]:
        dqn.train(short("run", total_timesteps=steps, max_episode_steps=1, resume=True))
        assert ("cannot check" in capsys.readouterr().out) == blind


REFUSED = {
    "count": in_train("count", "0"),
    "seen": in_train("seen", "set()"),
    "random.Random": [in_the_agent("self.own = python_random.Random(0)")],
    "Generator": [in_the_agent("self.own = torch.Generator()")],
    "agent.past.0": [
        in_the_agent("self.past = []"),
        in_update("self.past.append(copy.deepcopy(self.online))"),
    ],
    "agent.slow": [
        in_the_agent("self.slow = {p: p.data.clone() for p in self.online.parameters()}")
    ],
    "agent.recent": [in_update("self.recent = deque([1], maxlen=3)")],
    "agent.online.*.norm": [in_update("self.online.norm = nn.Identity()")],
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name_before_a_checkpoint_is_written(name):
    script = edited(*REFUSED[name])
    with pytest.raises(SystemExit, match=name):
        script.train(short("run", script, **SETTINGS))
    assert not list(Path().glob("run/checkpoint.*"))


@pytest.mark.parametrize("held, log", [("run = run", "run.log"), ("log = run.log", "log")])
def test_an_agent_logs_from_its_update_and_its_copy_logs_nothing(held, log):
    whole_and_parts(
        [
            (
                "        for step in run.steps",
                f"        agent.{held}\n        for step in run.steps",
            ),
            after(
                "        loss, q = self.loss(*map(self.tensor, batch))",
                f'        self.{log}({{"copy": 1}})',
            ),
            in_update(
                f'self.{log}({{"losses/own": loss.detach()}}); self.{log}({{"losses/own": 0}})'
            ),
        ]
    )
    assert_same_run("parts", "whole")
    assert {x for x, _ in curves("parts")["losses/own"]} == set(range(104, 561, 4))
    assert "copy" not in curves("parts")


def test_state_that_the_script_no_longer_has_is_named():
    script = edited(in_the_agent("self.count = 0"))
    script.train(short("run", script, total_timesteps=300))
    with pytest.raises(SystemExit, match="agent.count"):
        dqn.train(short("run", resume=True))
    assert "model.pt" in os.listdir("run")
