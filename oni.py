"""Orthogonalization by Newton's Iteration (ONI): Algorithms 1 and 2, and layers built on them.

From "Controllable Orthogonalization for Stabilizing Neural Network Training in Deep Reinforcement
Learning". A layer trains an unconstrained proxy V and computes with W, which is V centred, scaled,
and moved T Newton steps towards an orthogonal matrix:

    model = oni.apply_oni(model, layers=(-2,), T=2)  # the penultimate layer, as in the paper

At the paper's T of 1 or 2, W is far from orthogonal. T=0 is not "off": it still centres and scales.
There is no gain and no epsilon. A layer's `.weight` is V, so code that reads it instead of calling
the layer (pruning, fusion) needs `remove_oni` first.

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


# Algorithm 1. Its line 8 stands apart, because ONILinear regroups that line and never forms W.


def _newton_forward(V: Tensor, T: int) -> Saved:
    Vc = V - V.mean(dim=1, keepdim=True)  # line 1: V - V 1 1ᵀ / d_i
    # Line 2: Z = Vc / √‖Vc Vcᵀ‖_F. That norm sums V's fourth powers, which soon leave float32, so
    # it is taken of gram / unit, times unit. As the unit is a power of two, that changes no bit.
    gram = Vc @ Vc.T
    unit = 2 ** gram.detach().amax((0, 1)).clamp(min=torch.finfo(V.dtype).tiny).log2().floor()
    norm = (torch.linalg.matrix_norm(gram / unit) * unit).sqrt()
    # The paper leaves two cases open. For 0/0 we give W = 0, and for an overflow NaN.
    norm = torch.where(norm == 0, 1, norm.nan_to_num(torch.nan, posinf=torch.nan))
    Z = Vc / norm  # singular values are now at most 1, where Newton's iteration converges
    S = gram / norm**2  # line 3: Z Zᵀ, from line 2's product
    B = [torch.eye(len(V), dtype=V.dtype, device=V.device)]  # line 4: B_0 = I
    for t in range(1, T + 1):  # lines 5 and 7
        B3S = S if t == 1 else B[t - 1] @ B[t - 1] @ B[t - 1] @ S  # B_0 = I needs no product
        B.append(1.5 * B[t - 1] - 0.5 * B3S)  # line 6: B_t = 3/2 B_{t-1} - 1/2 B_{t-1}³ S
    return norm, Z, S, *B


def oni_forward(V: Tensor, T: int) -> tuple[Tensor, Saved]:
    """Algorithm 1: the weight W of a proxy matrix V, and what `oni_backward` needs."""
    _check(T)
    saved = _newton_forward(V, T)  # lines 1 to 7
    norm, Z, S, *B = saved
    W = B[T] @ Z  # line 8: W = B_T Z
    return W, saved


# Algorithm 2. It parts at the same place: first come the two gradients of W = B_T Z. Computed as
# printed it would cost 1.4 times the layer's arithmetic, so its lines share products. Each printed
# line stands above its code, with the identity that leads from one to the other.


def oni_backward(dW: Tensor, saved: Saved) -> Tensor:
    """Algorithm 2: dL/dV from dL/dW, without autograd."""
    norm, Z, S, *B = saved
    dB_T = dW @ Z.T  # line 1: dB_T = dW Zᵀ
    dZ_direct = B[-1].T @ dW  # line 6's first term: B_Tᵀ dW
    return _newton_backward(dB_T, dZ_direct, saved)


def _newton_backward(dB_T: Tensor, dZ_direct: Tensor, saved: Saved) -> Tensor:
    norm, Z, S, *B = saved  # the paper saves Vc, but uses only its norm: √‖Vc Vcᵀ‖_F
    T = len(B) - 1
    dB, A3_dB = {T: dB_T}, {}
    for t in range(T, 1, -1):  # lines 2 and 4, except t = 1, whose dB_0 nothing uses
        # Line 3, with B for B_{t-1}:
        #   dB_{t-1} = 3/2 dB_t - 1/2 [dB_t (B² S)ᵀ + (B²)ᵀ dB_t Sᵀ + Bᵀ dB_t (B S)ᵀ]
        # B is a polynomial in S, so the two commute. With A = Bᵀ, (B² S)ᵀ = A² Sᵀ and
        # (B S)ᵀ = A Sᵀ, and all three terms end in Sᵀ:
        #            = 3/2 dB_t - 1/2 [dB_t A² + A² dB_t + A dB_t A] Sᵀ
        A = B[t - 1].T
        A2 = A @ A
        A2_dB = A2 @ dB[t]
        dB[t - 1] = 1.5 * dB[t] - 0.5 * (dB[t] @ A2 + A2_dB + A @ dB[t] @ A) @ S.T
        A3_dB[t] = A @ A2_dB  # line 5's term: (B_{t-1}³)ᵀ dB_t = A (A² dB_t)

    # Line 5: dS = -1/2 Σ_{t=1..T} (B_{t-1}³)ᵀ dB_t. As B_0 = I, the first term is dB_1.
    dS = -0.5 * sum((A3_dB[t] if t > 1 else dB[1] for t in range(1, T + 1)), torch.zeros_like(S))

    # Line 6: dZ = B_Tᵀ dW + (dS + dSᵀ) Z
    #            = dZ_direct + dS_sym Z. It is never formed: line 7 takes its two terms apart.
    dS_sym = dS + dS.T

    # Line 7: dVc = (dZ - tr[dZᵀ Z] Z Zᵀ Z) / √‖Vc Vcᵀ‖_F. As Z Zᵀ = S and the trace is cyclic,
    #   tr[dZᵀ Z] = tr[dZ_directᵀ Z] + tr[dS_symᵀ S], where tr[Xᵀ Y] is a dot product of entries;
    #         dVc = (dZ_direct + (dS_sym - tr[dZᵀ Z] S) Z) / norm, where addmm(X, Y, Z) is X + Y Z.
    trace = dZ_direct.flatten() @ Z.flatten() + dS_sym.flatten() @ S.flatten()
    dVc = torch.addmm(dZ_direct, dS_sym - trace * S, Z).div_(norm)

    return dVc.sub_(dVc.mean(dim=1, keepdim=True))  # line 8: dV = dVc - dVc 1 1ᵀ / d_i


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


# ONILinear uses B_T and Z themselves, so autograd gives it line 1 and line 6's first term.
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


def _needs_tie(V: Tensor) -> bool:
    if torch.compiler.is_compiling():  # it cannot trace an idle tie, and an export drops a tie
        return torch.is_grad_enabled() and V.requires_grad and not torch.compiler.is_exporting()
    return torch.is_grad_enabled() or torch.jit.is_tracing()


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
        tied = _needs_tie(matrix)
        W, saved = oni_forward(matrix.detach() if tied else matrix, min(T, PRINTED_STEPS))
        if tied:
            W = _TieWeight.apply(matrix, W, *saved)
        for _ in range(PRINTED_STEPS, T):
            W = 1.5 * W - 0.5 * (W @ W.T) @ W  # line 6 times Z (B commutes with S), and stable
    return W.reshape(V.shape).to(V.dtype)


def _check(T: int) -> None:
    if not isinstance(T, Integral) or T < 0:
        raise ValueError(f"T must be an integer, 0 or more, not {T!r}")


def _autocasting(X: Tensor) -> bool:
    return not X.is_meta and torch.is_autocast_enabled(X.device.type)


def _without_autocast(X: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(X.device.type, enabled=False) if _autocasting(X) else nullcontext()


# Layers


class _Layer(nn.Module):
    T: int
    weight: Tensor

    def __init__(self, *args: Any, T: int = 2, device: Any = None, **kwargs: Any) -> None:
        if device is not None:  # named above, because nn.utils.skip_init looks for it
            kwargs["device"] = device
        super().__init__(*args, **kwargs)
        self.T = T
        self.register_forward_pre_hook(_must_be_called)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, T={self.T}"

    # A buffer such as "oni_T2" puts T in the state dict, which a plain layer then refuses. It is
    # the name that counts, because soft updates and noise do arithmetic on every value.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "T":
            _check(value)
            for stale in {key for key in self._buffers if key[:5] == "oni_T"} - {f"oni_T{value}"}:
                del self._buffers[stale]
            self._buffers.setdefault(f"oni_T{value}", next(self.parameters()).new_tensor(value))
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.T = self.T  # for the buffer's name, if T was written straight into vars(self)
        state.setdefault(f"{prefix}oni_T{self.T}", torch.tensor(float(self.T)))  # plain loads as V
        if len(keys := [key for key in state if key.startswith(f"{prefix}oni_T")]) > 1:
            raise RuntimeError(f"The state dict has {keys[0]}, but that layer has T={self.T}")
        super()._load_from_state_dict(state, prefix, *rest)


def _must_be_called(layer: nn.Module, inputs: Any) -> None:
    """Unless a layer has a hook, nn.TransformerEncoderLayer skips it and multiplies by V itself."""


class ONILinear(_Layer, nn.Linear):
    """`nn.Linear`, with its arguments and `T=`. `.weight` is the proxy V."""

    _held = False
    _held_at: tuple[Any, Tensor, Saved] | None = None  # T and V's kind; V's bits; lines 1 to 7

    def forward(self, input: Tensor) -> Tensor:
        V = self.weight
        if self.T > PRINTED_STEPS or V.itemsize < 4 or _autocasting(V):
            return F.linear(input, orthogonalize(V, self.T), self.bias)
        tied, traced = _needs_tie(V), torch.compiler.is_compiling() or torch.jit.is_tracing()
        if self._held and not traced and type(V) is nn.Parameter and not V.is_meta:
            saved = self._reuse(V)
        else:
            saved = _newton_forward(V.detach() if tied else V, self.T)
        norm, Z, S, *_, B_T = saved
        if tied:
            B_T, Z = _TieFactors.apply(V, *saved)
        # Line 8 as (x Zᵀ) B_Tᵀ, which is cheaper than forming W for a batch smaller than d_i.
        return F.linear(F.linear(input, Z), B_T, self.bias)

    def _reuse(self, V: Tensor) -> Saved:
        """Lines 1 to 7, run only for a new V. Fused Adam leaves no mark, so compare it all."""
        kind, bits, last = (self.T, V.shape, V.dtype, V.device), _bits(V), self._held_at
        if last is None or last[0] != kind or not torch.equal(last[1], bits):
            with torch.inference_mode(False):  # what was built for acting also serves training
                last = self._held_at = kind, bits.clone(), _newton_forward(V.detach(), self.T)
        return last[2]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_held_at": None}  # a copy builds its own


def _bits(V: Tensor) -> Tensor:
    """V as integers: the wider they are, the faster they compare."""
    flat = V.detach().ravel()
    return flat.view(torch.int32 if len(flat) % 2 or flat.storage_offset() % 2 else torch.int64)


class ONIConv2d(_Layer, nn.Conv2d):
    """`nn.Conv2d`, with its arguments and `T=`. `.weight` is the proxy V."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, orthogonalize(self.weight, self.T), self.bias)


def hold(model: nn.Module) -> None:
    """From now on, each ONILinear reuses its last build for as long as V and T stay the same."""
    for layer in model.modules():
        if isinstance(layer, ONILinear):
            layer._held = True


def release(model: nn.Module) -> None:
    """End `hold`, and free what it kept."""
    for layer in model.modules():
        if isinstance(layer, ONILinear):
            layer._held, layer._held_at = False, None


def apply_oni(model: Model, layers: Iterable[int], T: int) -> Model:
    """Convert layers of `model` in place, keeping their parameters: -1 is the output (Section 3.5).

    Layers with a weight matrix or kernel count, in the order in which the model registered them.
    """
    learnable = [module for name, module in model.named_modules() if _counts(name, module)]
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
        layer.T = T
        layer.register_forward_pre_hook(_must_be_called)
    return model


def _counts(name: str, module: nn.Module) -> bool:
    """Whether a module has a position. A parametrization's weights are those of its layer."""
    if "parametrizations" in name.split(".") or isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return False
    own = [*module.parameters(recurse=False)]
    own += getattr(module, "parametrizations", nn.Module()).parameters()
    return isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or any(p.ndim > 1 for p in own)


def remove_oni(model: Model) -> Model:
    """Make each ONI layer of `model`, in place, a plain layer whose weight is W."""
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, _Layer)}
    for name, layer in layers.items():
        if type(layer) not in (ONILinear, ONIConv2d) or type(layer.weight) is not nn.Parameter:
            raise ValueError(f"{name or 'the layer'} is subclassed, parametrized or pruned")
    for layer in layers.values():
        W = orthogonalize(layer.weight.detach(), layer.T)
        layer.weight = nn.Parameter(W, layer.weight.requires_grad)  # V may be another's weight too
        layer.__class__ = nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d
        layer._buffers.pop(f"oni_T{layer.T}", None)
        for name in ("T", "_held", "_held_at"):
            vars(layer).pop(name, None)
        for key, hook in list(layer._forward_pre_hooks.items()):
            if hook is _must_be_called:
                del layer._forward_pre_hooks[key]
    return model
