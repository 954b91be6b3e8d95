"""A second device for a CPU build of torch, on which mixing devices raises as it does on CUDA.

    python tests/second_device.py dqn   # or atari, drq or edit: train, move between devices, play

It cannot show asynchrony, or CUDA's numbers. It is torch's PrivateUse1 slot, named "toy". Its
tensors wrap CPU tensors, so a run must equal the CPU's to the bit. The slot cannot be freed again:
use it in a process of its own.
"""

import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import helpers

import oni
from experiments import play

aten, OPS = torch.ops.aten, Counter()
MAY_MIX = (aten.copy_, aten._to_copy, aten.index, aten.index_put_)  # as on CUDA; 0-d tensors too


class Backend(_DummyBackendModule):
    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class Toy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, x):
        with torch.inference_mode(x.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device="toy:0"
            )
        self.host = x
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **kwargs or {})


def run(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    strays = [x for x in tensors if type(x) is not Toy and x.ndim]
    if strays and (op.overloadpacket not in MAY_MIX or "index" in op.name() and args[0].is_cpu):
        raise RuntimeError(f"{op}: expected all tensors on one device, but found toy and cpu")
    if op.overloadpacket is aten._fused_adam_:  # CUDA's kernel refuses what the CPU's gets wrong
        for group in zip(*args[:4], strict=True):
            layouts = {
                tuple(s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1) for x in group
            }
            assert len(layouts) == 1 and all(type(x) is Toy for x in args[5]), layouts
    if op is aten.to.device or op is aten.to.dtype_layout or op is aten.to.dtype:
        return op.decompose(*args, **kwargs)  # inference mode hands these over whole
    leaves = str(kwargs.get("device")) == "cpu"
    OPS["to host" if leaves else "to device" if strays else str(op)] += not op.is_view
    inner, named = tree_map_only(Toy, lambda x: x.host, (args, kwargs))
    with torch.inference_mode(torch.is_inference_mode_enabled()), torch.no_grad():
        out = op(*inner, **named | ({"device": "cpu"} if "device" in named else {}))
    if op._schema.is_mutable:
        return None if out is None else kwargs.get("out", args[0])
    return out if leaves else tree_map_only(torch.Tensor, Toy, out)


_setup_privateuseone_for_python_backend("toy", Backend())
torch.autograd.set_multithreading_enabled(False)
LIBRARY = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default,
                aten.arange.default):  # fmt: skip
    LIBRARY.impl(factory, lambda *a, op=factory, **k: run(op, *a, **k), "PrivateUse1")
LIBRARY.impl(
    aten._copy_from.default, lambda src, dst, *_: run(aten.copy_.default, dst, src), "PrivateUse1"
)
# `hold` reuses a build only for a plain Parameter, which a CUDA weight is and a Toy is not.
oni.type = lambda x: torch.nn.Parameter if isinstance(x, torch.nn.Parameter) else type(x)


def allow(script):
    """`prepare` knows only the CPU and CUDA."""
    prepare = script.prepare
    script.prepare = lambda args, game: replace(
        prepare(replace(args, device="cpu"), game), device=args.device
    )
    return script


# Tensors that exist from the start and that are made later, on the run's device and on the CPU.
BUILT = """\
        self.mean, self.on_cpu, self.recent = None, None, []
        self.total, self.count = torch.zeros(2, device=args.device), torch.zeros(2)
        self.online.scale = torch.ones(2, device=args.device)"""
USED = """\
        now = self.online.output.bias.detach()[:2].clone()
        self.mean = now if self.mean is None else self.mean.lerp(now, 0.1)
        self.recent = [*self.recent[-2:], {"bias": now}]
        self.total += self.recent[0]["bias"] + self.mean
        self.online.scale = self.online.scale + now
        self.count += 1
        rate = (self.total * self.online.scale).sum().cpu() + self.count.sum()
        self.optimizer.param_groups[0]["lr"] = rate.cos().item() ** 2 / 1e3"""
ON_CPU = """\
        self.on_cpu = self.count + (0 if self.on_cpu is None else self.on_cpu)"""


def check(name, devices):
    script = getattr(helpers, name, None)
    if not script:  # after a run on the CPU, nothing says which of its tensors should stay there
        used = USED if "cpu" in devices[:-1] else f"{USED}\n{ON_CPU}"
        script = helpers.edited(
            helpers.after("        oni.hold(self.target)", BUILT),
            helpers.after("        self.optimizer.step()", used),
        )
    allow(script).STATISTICS_BATCH = 2
    args = helpers.short("cpu", script, oni_layers=(-2, -3), oni_iterations=2, resume=True)
    args.total_timesteps = min(args.total_timesteps, 480)
    args.checkpoint_frequency = args.total_timesteps // 8
    script.train(args)
    for part, device in enumerate(devices, 1):
        steps = args.total_timesteps * part // len(devices)
        script.train(replace(args, run_dir="toy", total_timesteps=steps, device=device))
    torch.testing.assert_close(helpers.weights("toy"), helpers.weights("cpu"), atol=0, rtol=0)
    assert OPS["aten._fused_adam_.default"] and OPS["aten.equal.default"]

    play.scripts.import_script = lambda path: script
    options, before = play.Options(Path("toy"), Path(script.__file__)), OPS.total()
    assert (
        play.play(options, ["--device", "toy"]) == play.play(options, []) and OPS.total() > before
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        check(sys.argv[1], sys.argv[2:] or ["toy", "toy", "cpu", "toy"])
        print("The same, to the bit")
