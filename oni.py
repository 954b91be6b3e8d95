"""Orthogonalization by Newton's Iteration (ONI): Algorithms 1 and 2, and layers built on them.

From "Controllable Orthogonalization for Stabilizing Neural Network Training in Deep Reinforcement
Learning". A layer trains an unconstrained proxy V and computes with W, which is V centred, scaled,
and moved T Newton steps towards an orthogonal matrix:

    model = oni.apply_oni(model, layers=(-2,), T=2)  # the penultimate layer, as in the paper

At the paper's T of 1 or 2, W is far from orthogonal. T=0 is not "off": it still centres and scales.
There is no gain and no epsilon. A layer's `.weight` is V, so code that reads it instead of calling
the layer (pruning, fusion) needs `orthogonalize(layer.weight, layer.T)`.

Letters and line numbers are the paper's, and dX is dL/dX.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Saved = tuple[Tensor, ...]  # line 2's denominator, Z, S, B_0, ..., B_T
Model = TypeVar("Model", bound=nn.Module)
PRINTED_STEPS = 5  # the paper's largest T; past it, line 6 amplifies float32 rounding


# Algorithm 1. It is cut before line 8, and Algorithm 2 to match, because ONILinear never forms W:
# it trains through the two `_newton` halves, and the rest is the gradient of a linear layer.


def _newton_forward(V: Tensor, T: int) -> Saved:
    _check(T)
    Vc = V - V.mean(dim=1, keepdim=True)  # line 1
    gram = Vc @ Vc.T
    norm = torch.linalg.matrix_norm(gram).sqrt()
    norm = torch.where(norm == 0, 1, norm)  # the paper leaves 0/0 open; we give W = 0
    Z = Vc / norm  # line 2: singular values are now at most 1, where Newton's iteration converges
    S = gram / norm**2  # line 3: Z Zᵀ, from line 2's product
    B = [torch.eye(len(V), dtype=V.dtype, device=V.device)]  # line 4
    for t in range(1, T + 1):  # lines 5 to 7
        B3S = S if t == 1 else B[t - 1] @ B[t - 1] @ B[t - 1] @ S  # B_0 = I needs no product
        B.append(1.5 * B[t - 1] - 0.5 * B3S)  # line 6
    return norm, Z, S, *B


def oni_forward(V: Tensor, T: int) -> tuple[Tensor, Saved]:
    """Algorithm 1: the weight W of a proxy matrix V, and what `oni_backward` needs."""
    saved = _newton_forward(V, T)  # lines 1 to 7
    norm, Z, S, *B = saved
    W = B[T] @ Z  # line 8
    return W, saved


# Algorithm 2


def oni_backward(dW: Tensor, saved: Saved) -> Tensor:
    """Algorithm 2: dL/dV from dL/dW, without autograd."""
    norm, Z, S, *B = saved
    dB = dW @ Z.T  # line 1
    dZ = B[-1].T @ dW  # line 6, first term
    return _newton_backward(dB, dZ, saved)


def _newton_backward(dB: Tensor, dZ: Tensor, saved: Saved) -> Tensor:
    norm, Z, S, *B = saved
    T = len(B) - 1
    dS = torch.zeros_like(S)
    for t in range(T, 1, -1):  # lines 2 to 4; dB is dL/dB_t on entry
        A = B[t - 1].T  # it commutes with Sᵀ, so all three terms of line 3 can end in Sᵀ
        A_dB = A @ dB
        AA_dB = A @ A_dB
        dS = dS - 0.5 * (A @ AA_dB)  # line 5, term t
        dB = 1.5 * dB - 0.5 * (((dB @ A + A_dB) @ A + AA_dB) @ S.T)  # line 3
    if T >= 1:
        dS = dS - 0.5 * dB  # line 5, term 1: B_0 = I is constant, so dL/dB_0 is never used

    # Line 6 adds dS_sym Z to dZ, and line 7 subtracts trace * S Z: one product with Z serves both.
    dS_sym = dS + dS.T
    trace = dZ.flatten() @ Z.flatten() + dS_sym.flatten() @ S.flatten()  # line 7's tr[dZᵀ Z]
    dVc = torch.addmm(dZ, dS_sym - trace * S, Z).div_(norm)  # lines 6 and 7
    return dVc.sub_(dVc.mean(dim=1, keepdim=True))  # line 8


# Autograd. Algorithm 1 runs on a detached V, and Algorithm 2 ties its results back to V.


class _Tie(torch.autograd.Function):
    """Its inputs are V, then what Algorithm 1 gave. Only V gets a gradient."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)


class _TieWeight(_Tie):
    @staticmethod
    def forward(V: Tensor, W: Tensor, *saved: Tensor) -> Tensor:
        return W.clone()

    @staticmethod
    def backward(ctx: Any, dW: Tensor) -> Any:
        V, W, *saved = ctx.saved_tensors
        with _without_autocast(V):
            return oni_backward(dW, _for_backward(V, saved)), None, *[None] * len(saved)


class _TieFactors(_Tie):
    @staticmethod
    def forward(V: Tensor, *saved: Tensor) -> tuple[Tensor, Tensor]:
        norm, Z, S, *B = saved
        return B[-1].view_as(S), Z.view_as(Z)

    @staticmethod
    def backward(ctx: Any, dB: Tensor, dZ: Tensor) -> Any:
        V, *saved = ctx.saved_tensors
        with _without_autocast(V):
            return _newton_backward(dB, dZ, _for_backward(V, saved)), *[None] * len(saved)


def _for_backward(V: Tensor, saved: list[Tensor]) -> Saved:
    norm, Z, S, *B = saved
    if torch.is_grad_enabled():  # a second derivative must see that these depend on V
        return _newton_forward(V, len(B) - 1)
    return norm, Z, S, *B


def orthogonalize(V: Tensor, T: int) -> Tensor:
    """W, differentiable, in the shape of V. A kernel counts as c_o x (c_i k_h k_w): Section 6.3."""
    _check(T)
    if V.ndim < 2 or not V.is_floating_point():
        raise ValueError(f"V must be a real matrix or kernel, not {V.dtype} {tuple(V.shape)}")
    matrix = V.flatten(1).to(torch.promote_types(V.dtype, torch.float32))
    with _without_autocast(V):
        W, saved = oni_forward(_detached(matrix), min(T, PRINTED_STEPS))
        W = _TieWeight.apply(matrix, W, *saved)
        for _ in range(PRINTED_STEPS, T):
            W = 1.5 * W - 0.5 * (W @ W.T) @ W  # line 6 times Z: the same step, but stable
    return W.reshape(V.shape).to(V.dtype)


def _check(T: int) -> None:
    if not isinstance(T, Integral) or T < 0:
        raise ValueError(f"T must be an integer, 0 or more, not {T!r}")


def _detached(V: Tensor) -> Tensor:
    return V if torch.compiler.is_exporting() else V.detach()  # an export drops our backward


def _autocasting(X: Tensor) -> bool:
    return not X.is_meta and torch.is_autocast_enabled(X.device.type)


def _without_autocast(X: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(X.device.type, enabled=False) if _autocasting(X) else nullcontext()


# Layers


class _Layer(nn.Module):
    T: int

    def __init__(self, *args: Any, T: int = 2, device: Any = None, **kwargs: Any) -> None:
        if device is not None:  # named above, because nn.utils.skip_init looks for it
            kwargs["device"] = device
        super().__init__(*args, **kwargs)
        self._start(T)

    def _start(self, T: int) -> None:
        _check(T)
        self.T = T
        self.register_forward_pre_hook(_must_be_called)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, T={self.T}"


def _must_be_called(layer: nn.Module, inputs: Any) -> None:
    """Unless a layer has a hook, nn.TransformerEncoderLayer skips it and multiplies by V itself."""


class ONILinear(_Layer, nn.Linear):
    """`nn.Linear`, with its arguments and `T=`. `.weight` is the proxy V."""

    _held: tuple[Tensor, Saved] | None = None  # set by `hold`: V, and lines 1 to 7 of it

    def forward(self, input: Tensor) -> Tensor:
        V = self.weight
        if not self._regroups() or _autocasting(V):
            return F.linear(input, orthogonalize(V, self.T), self.bias)
        held = self._held[1] if self._held and self._held[0] is V else None
        if held and not torch.is_grad_enabled():  # only a shortcut: there is no gradient to tie
            norm, Z, S, *_, B_T = held
        else:
            B_T, Z = _TieFactors.apply(V, *(held or _newton_forward(_detached(V), self.T)))
        # Line 8 as (x Zᵀ) B_Tᵀ, which is cheaper than forming W for a batch smaller than d_i.
        return F.linear(F.linear(input, Z), B_T, self.bias)

    def _regroups(self) -> bool:
        return self.T <= PRINTED_STEPS and self.weight.dtype in (torch.float32, torch.float64)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_held": None}  # a copy has not asked to be held


class ONIConv2d(_Layer, nn.Conv2d):
    """`nn.Conv2d`, with its arguments and `T=`. `.weight` is the proxy V."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, orthogonalize(self.weight, self.T), self.bias)


def apply_oni(model: Model, layers: Iterable[int], T: int) -> Model:
    """Convert layers of `model` in place, keeping their parameters: -1 is the output (Section 3.5).

    Layers with a weight matrix or kernel count, in the order in which the model registered them.
    """
    learnable = [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        or any(p.ndim > 1 for p in module.parameters(recurse=False))
        if not isinstance(module, nn.utils.parametrize.ParametrizationList)
    ]
    chosen: list[Any] = []
    for position in layers:
        if not -len(learnable) <= position <= -1:
            raise ValueError(f"no layer at {position}: positions are -{len(learnable)} to -1")
        layer = learnable[position]
        if type(layer) not in (nn.Linear, nn.Conv2d, ONILinear, ONIConv2d):
            raise ValueError(f"{type(layer).__name__} at {position} is no plain Linear or Conv2d")
        chosen.append(layer)
    _check(T)
    for layer in chosen:  # only now, so that a refusal leaves the model as it was
        layer.__class__ = ONILinear if isinstance(layer, nn.Linear) else ONIConv2d
        layer._start(T)
        release(layer)
    return model


@torch.inference_mode(False)  # what is held may be used for training
def hold(model: nn.Module) -> None:
    """Run lines 1 to 7 for each ONILinear now, and reuse them until the next `hold` or `release`.

    Call it again whenever V or T changes. No cheap check could tell: fused Adam leaves no trace.
    """
    for layer in model.modules():
        if isinstance(layer, ONILinear) and layer._regroups():
            with _without_autocast(layer.weight):
                layer._held = layer.weight, _newton_forward(layer.weight.detach(), layer.T)


def release(model: nn.Module) -> None:
    """End `hold`: every call builds from the current V again."""
    for layer in model.modules():
        if isinstance(layer, ONILinear):
            layer._held = None
