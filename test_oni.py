"""oni.py against oracles that share no code with it: the SVD, and Algorithm 1 under autograd."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import oni

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def svd_oracle(V, T):
    """Each normalized singular value of the centred V, sent T times through 1.5 s - 0.5 s³."""
    M = V.detach().cpu().double().reshape(len(V), -1)
    U, s, Vh = torch.linalg.svd(M - M.mean(1)[:, None], full_matrices=False)
    s = s / s.pow(4).sum().pow(0.25)
    for _ in range(T):
        s = 1.5 * s - 0.5 * s**3
    return ((U * s) @ Vh).reshape(V.shape)


def autograd_oracle(V, T):
    """Algorithm 1 exactly as printed."""
    M = V.reshape(len(V), -1)
    ones = M.new_ones(M.shape[1], 1)
    Vc = M - M @ ones @ ones.T / M.shape[1]
    Z = Vc / (Vc @ Vc.T).square().sum() ** 0.25
    S = Z @ Z.T
    B = torch.eye(len(M)).to(M)
    for _ in range(T):
        B = 1.5 * B - 0.5 * torch.linalg.matrix_power(B, 3) @ S
    return (B @ Z).reshape(V.shape)


def output_with(layer, W, x):
    """What the plain layer would give with weight W."""
    W = W.to(x)
    return F.linear(x, W, layer.bias) if W.ndim == 2 else F.conv2d(x, W, layer.bias)


def assert_current(layer, x):
    assert_close(
        layer(x),
        output_with(layer, svd_oracle(layer.weight, layer.T), x),
        atol=2e-3 if x.is_cuda else 1e-5,
        rtol=1e-4,
    )


def error(value, truth):
    return ((value.cpu().double() - truth).norm() / truth.norm()).item()


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@st.composite
def proxies(draw, kernels=False):
    """Wide, square, tall or one-row, of any rank and scale; Gaussian, or of small integers."""
    if kernels and draw(st.booleans()):
        shape = [draw(st.integers(low, 3)) for low in (1, 1, 1, 2)]
        return noise(*shape, seed=draw(st.integers(0, 1000)))
    rows, columns = draw(st.integers(1, 7)), draw(st.integers(2, 7))
    if draw(st.booleans()):
        values = draw(
            st.lists(st.integers(-9, 9), min_size=rows * columns, max_size=rows * columns)
        )
        V = torch.tensor(values, dtype=torch.float64).reshape(rows, columns)
        assume((V[:, :1] != V).any())
        return V
    rank, seed = draw(st.integers(1, min(rows, columns))), draw(st.integers(0, 1000))
    V = noise(rows, rank, seed=seed) @ noise(rank, columns, seed=seed + 1)
    return V * draw(st.floats(0.1, 10)) + draw(st.floats(-3, 3))


NAMED = {
    "wide": noise(3, 8),
    "square": noise(5, 5),
    "tall": noise(8, 3),
    "one row": noise(1, 6),
    "rank-deficient": noise(6, 2) @ noise(2, 7, seed=1),
    "kernel": noise(4, 2, 3, 2),
}


@pytest.fixture(
    params=[(kind, device) for kind in ("linear", "conv") for device in DEVICES], ids="-".join
)
def case(request):
    """A layer and an input for it."""
    kind, device = request.param
    if kind == "linear":
        return oni.ONILinear(9, 5, T=2, device=device), torch.randn(4, 9, device=device)
    return oni.ONIConv2d(2, 5, 3, T=2, device=device), torch.randn(4, 2, 5, 5, device=device)


# The two algorithms


@seeded
@given(proxies(), st.integers(0, 5))
def test_forward_equals_the_svd_oracle(V, T):
    assert_close(oni.oni_forward(V, T)[0], svd_oracle(V, T), atol=1e-9, rtol=0)


@seeded
@given(proxies(), st.integers(0, 5))
@example(NAMED["rank-deficient"], 5)
def test_backward_equals_autograd(V, T):
    dW = noise(*V.shape, seed=7)
    with torch.no_grad():
        dV = oni.oni_backward(dW, oni.oni_forward(V, T)[1])
    V = V.clone().requires_grad_()
    assert_close(dV, torch.autograd.grad(autograd_oracle(V, T), V, dW)[0], atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("T", [0, 1, 2, 3, 4, 5, 6, 9])
@pytest.mark.parametrize("name", NAMED)
def test_gradcheck(name, T):
    V = NAMED[name].clone().requires_grad_()
    assert_close(oni.orthogonalize(V, T), svd_oracle(V, T), atol=1e-9, rtol=0)
    assert torch.autograd.gradcheck(lambda V: oni.orthogonalize(V, T), V, atol=1e-4)


@seeded
@given(proxies(kernels=True), st.integers(0, 8))
def test_layers_equal_the_oracles(V, T):
    if V.ndim == 2:
        layer, x = oni.ONILinear(V.shape[1], len(V), T=T), noise(3, V.shape[1])
    else:
        layer, x = oni.ONIConv2d(V.shape[1], len(V), V.shape[2:], T=T), noise(3, V.shape[1], 4, 4)
    layer.double().weight.data.copy_(V)
    y = layer(x.requires_grad_())
    assert_close(y, output_with(layer, svd_oracle(V, T), x), atol=1e-8, rtol=0)

    def plain(x, V, bias):  # the stable steps, as the printed ones drift even in float64
        W = autograd_oracle(V, 0).flatten(1)
        for _ in range(T):
            W = 1.5 * W - 0.5 * W @ (W.T @ W)
        return output_with(layer, W.reshape(V.shape), x)

    inputs, dy = (x, layer.weight, layer.bias), noise(*y.shape, seed=3)
    wanted = torch.autograd.grad(plain(*inputs), inputs, dy)
    assert_close(torch.autograd.grad(y, inputs, dy), wanted, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("d_o, d_i, T", [(128, 1024, 1), (512, 3136, 2), (1024, 1024, 2)])
def test_float32_at_the_papers_sizes(d_o, d_i, T, device):
    layer = oni.ONILinear(d_i, d_o, bias=False, T=T, device=device)
    x, dy = noise(8, d_i), noise(8, d_o, seed=1)
    V = layer.weight.detach().cpu().double().requires_grad_()
    wanted = x @ autograd_oracle(V, T).T
    wanted.backward(dy)
    y = layer(x.to(layer.weight))
    y.backward(dy.to(y))
    assert error(y, wanted) < 1e-5
    assert error(layer.weight.grad, V.grad) < 1e-5


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("T", [0, 2, 7])
def test_every_gradient_of_v_comes_from_algorithm_2(case, T, held, monkeypatch):
    layer, x = case
    layer.T = T
    if held:
        oni.hold(layer)
    monkeypatch.setattr(oni, "_newton_backward", lambda dB, dZ, saved: torch.full_like(dZ, 42))
    layer(x).sum().backward()
    assert (layer.weight.grad == 42).all()


# Hard inputs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("T", [1, 5, 6, 7, 8, 15, 20])
def test_nearly_low_rank_float32_stays_accurate(T, device):
    V = (torch.randn(128, 4) @ torch.randn(4, 1024) + 0.05 * torch.randn(128, 1024)).to(device)
    layer = oni.ONILinear(1024, 128, bias=False, T=T, device=device)
    layer.weight.data.copy_(V)
    assert error(oni.orthogonalize(V, T), svd_oracle(V, T)) < 1e-3
    assert error(layer(torch.eye(1024, device=device)).T, svd_oracle(V, T)) < 1e-3


def test_two_steps_leave_an_orthogonal_matrix_far_from_orthogonal():
    singular = torch.linalg.svdvals(
        oni.orthogonalize(nn.init.orthogonal_(torch.empty(1024, 1024)), 2)
    )
    assert_close(singular[:-1], torch.full((1023,), 0.385), atol=1e-3, rtol=0)
    assert singular[-1] < 1e-5


def test_many_steps_give_orthonormal_rows_or_columns():
    W = oni.orthogonalize(torch.randn(16, 64), 20)
    assert_close(W @ W.T, torch.eye(16))
    W = oni.orthogonalize(torch.randn(64, 16), 20)
    assert_close(W.T @ W, torch.eye(16) - 1 / 16)  # centring has removed one direction


@pytest.mark.parametrize("T", [1, 5, 10])
def test_more_rows_than_columns(T):
    V = torch.randn(256, 32)
    assert error(oni.orthogonalize(V, T), svd_oracle(V, T)) < 1e-4


@pytest.mark.parametrize("scale", [1e-15, 1e-11, 1e-6, 1e-3, 1e3, 1e6, 1e8, 1e15])
def test_scale_does_not_matter(scale):
    V = torch.randn(128, 1024)
    for base in (V, 0.02 * V):
        assert error(oni.orthogonalize(scale * base, 2), svd_oracle(V, 2)) < 1e-5


@pytest.mark.parametrize("T", [0, 2, 8])
@pytest.mark.parametrize("value", [0.0, 1.0, 0.1])
def test_constant_rows_give_no_nan(case, value, T):
    layer, x = case
    layer.T = T
    nn.init.constant_(layer.weight, value)
    y = layer(x)
    y.square().sum().backward()
    assert y.isfinite().all() and layer.weight.grad.isfinite().all()
    if value == 0:
        assert not oni.orthogonalize(layer.weight, T).any()
        assert layer.weight.grad.any()  # so it can leave zero


@pytest.mark.parametrize("power", range(15, 38))
def test_a_huge_v_gives_the_right_w_or_one_that_is_not_finite(power):
    V = torch.randn(64, 256)
    W = oni.orthogonalize(10.0**power * V, 2)
    assert not W.isfinite().all() or error(W, svd_oracle(V, 2)) < 1e-5


def test_nan_is_not_hidden():
    assert oni.orthogonalize(torch.tensor([[1.0, torch.nan], [1, 2]]), 1).isnan().all()


@pytest.mark.parametrize("T", [-1, 1.5, "2", None])
def test_bad_t_is_refused(T):
    for call in (
        lambda: oni.oni_forward(torch.randn(2, 3), T),
        lambda: oni.orthogonalize(torch.randn(2, 3), T),
        lambda: oni.ONILinear(2, 3, T=T),
        lambda: oni.ONIConv2d(2, 3, 1, T=T),
        lambda: oni.apply_oni(nn.Linear(2, 3), (-1,), T),
    ):
        with pytest.raises(ValueError, match="T must be"):
            call()


@pytest.mark.parametrize("V", [torch.ones(3), torch.ones(2, 3).long(), torch.ones(2, 3).cfloat()])
def test_what_is_no_real_matrix_is_refused(V):
    with pytest.raises(ValueError, match="real matrix"):
        oni.orthogonalize(V, 1)


# A layer is never stale


def fused_adam(layer):
    torch.optim.Adam(layer.parameters(), lr=0.1, fused=True).step()


def load(layer, **options):
    layer.load_state_dict(
        {k: torch.randn_like(v) for k, v in layer.state_dict().items()}, **options
    )


def through_numpy(layer):
    V = layer.cpu().weight.detach().numpy()
    V[(-1,) * V.ndim] += 1


def from_a_vector(layer):  # V becomes a view that starts at an odd offset
    vector = torch.randn(1 + sum(p.numel() for p in layer.parameters())).to(layer.weight)
    nn.utils.vector_to_parameters(vector[1:], layer.parameters())


def strided(layer):
    layer.weight.data = torch.randn(*layer.weight.shape, 2).to(layer.weight)[..., 0]


CHANGES = {
    "fused Adam": fused_adam,
    "data": lambda layer: layer.weight.data.normal_(),
    "average": lambda layer: layer.weight.data.lerp_(torch.randn_like(layer.weight), 0.05),
    "clamp": lambda layer: layer.weight.data.clamp_(-0.1, 0.1).add_(
        0.01 * torch.randn_like(layer.weight)
    ),
    "NumPy": through_numpy,
    "load": load,
    "assign": lambda layer: load(layer, assign=True),
    "vector": from_a_vector,
    "strided": strided,
    "init": lambda layer: nn.init.orthogonal_(layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "replace": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    "T": lambda layer: setattr(layer, "T", (layer.T + 2) % 7),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("held", [False, True])
def test_next_output_uses_the_new_v(case, change, held):
    layer, x = case
    if held:
        oni.hold(layer)
    before = layer(x)
    before.square().sum().backward()
    CHANGES[change](layer)
    layer.to(x.device)
    assert not torch.allclose(layer(x), before)
    assert_current(layer, x)
    with torch.no_grad():
        assert_current(layer, x)


def one_bit(layer):
    V, i = layer.weight.data, tuple(int(torch.randint(n, ())) for n in layer.weight.shape)
    V[i] = V[i].nextafter(V[i] + 1)


def act(layer):
    with torch.inference_mode():
        layer(torch.ones(layer.in_features).to(layer.weight))


EVENTS = CHANGES | {
    "one bit": one_bit,
    "swap rows": lambda layer: layer.weight.data.copy_(layer.weight.data.flip(0)),
    "float": lambda layer: layer.float(),
    "double": lambda layer: layer.double(),
    "act": act,
    "hold": oni.hold,
    "hold again": lambda layer: (oni.release(layer), oni.hold(layer)),
    "nothing": lambda layer: None,
}


@seeded
@given(st.integers(3, 6), st.lists(st.tuples(st.sampled_from(list(EVENTS)), st.booleans())))
def test_no_sequence_of_changes_leaves_an_output_or_a_gradient_stale(d_i, events):
    torch.manual_seed(0)
    layer = oni.ONILinear(d_i, 3)
    oni.hold(layer)
    for name, look in [("nothing", True), *events, ("nothing", True)]:
        EVENTS[name](layer)
        if look:
            fresh = oni.ONILinear(d_i, 3, T=layer.T)  # on the same tensors, and never held
            fresh.load_state_dict(layer.state_dict(), assign=True)
            x, results = torch.randn(2, d_i).to(layer.weight).requires_grad_(), []
            for each in (layer, fresh):
                each.zero_grad()
                x.grad, y = None, each(x)
                y.square().sum().backward()
                results.append((y, x.grad, each.weight.grad))
            assert_close(*results, atol=0, rtol=0)


def test_a_soft_target_reaches_the_right_value():
    """One state with reward 0.1 and discount 0.9, so Q = 1, and no bias that could learn it."""
    online, x = oni.ONILinear(4, 1, bias=False, T=1), torch.tensor([3.0, -1, 0, 2])
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), 0.01, fused=True)
    oni.hold(online)
    oni.hold(target)
    for _ in range(1000):
        optimizer.zero_grad()
        F.mse_loss(online(x), 0.1 + 0.9 * target(x)).backward()
        optimizer.step()
        target.weight.data.lerp_(online.weight.data, 0.2)
    assert online(x).item() == pytest.approx(1, abs=0.01)


def test_moving_to_another_type_and_device(case):
    layer, x = case
    layer(x)
    assert_current(layer.to("cpu", torch.float64), x.cpu().double())


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_shares_nothing(case, clone, held):
    layer, x = case
    if held:
        oni.hold(layer)
    before = layer(x)
    before.sum().backward()
    target = clone(layer)
    assert torch.equal(target(x), before)
    target.weight.data.normal_()
    assert_current(target, x)
    assert torch.equal(layer(x), before)


def test_hold_changes_no_bit_and_saves_the_build_until_release():
    layer, x = oni.ONILinear(90, 5), torch.randn(1, 90)

    def results():
        with torch.no_grad():
            y = layer(x)
        return y, [torch.autograd.grad(layer(x).square().sum(), layer.weight) for _ in range(2)]

    def flops():
        with FlopCounterMode(display=False) as counter:
            layer(x)
        return counter.get_total_flops()

    wanted, building = results(), flops()
    oni.hold(layer)
    assert_close(results(), wanted, atol=0, rtol=0)
    oni.hold(layer)
    assert flops() == 2 * (90 * 5 + 5 * 5) < building
    layer.weight.data[0, 0] += 1
    assert flops() == building > flops()
    oni.release(layer)
    assert flops() == building == flops()


# State dicts


def test_a_state_dict_is_refused_by_a_plain_layer_and_by_another_t():
    state = oni.apply_oni(network(), (-2, -3), 1).state_dict()
    with pytest.raises(RuntimeError, match=r"3\.0\.oni_T1"):
        network().load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"1\.oni_T1"):
        oni.apply_oni(network(), (-2,), 1).load_state_dict(state)
    other = oni.apply_oni(oni.apply_oni(network(), (-3,), 1), (-2,), 2)
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=r"3\.0\.oni_T1.*T=2"):
            other.load_state_dict(state, strict)


@pytest.mark.parametrize("plain", [False, True])
def test_a_state_dict_with_this_t_or_none_loads_as_v(plain):
    source = network() if plain else oni.apply_oni(network(), (-2, -3), 3)
    file, model = io.BytesIO(), oni.apply_oni(network(), (-2, -3), 3)
    torch.save(source.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict(state)
    assert_close(list(model.parameters()), list(source.parameters()), atol=0, rtol=0)
    assert state.keys() == source.state_dict().keys()


def test_a_t_that_is_set_later_is_the_one_recorded(case):
    layer, _ = case
    layer.T = 4
    assert list(layer.state_dict()) == ["weight", "bias", "oni_T4"]
    with pytest.raises(ValueError, match="T must be"):
        layer.T = -1
    assert layer.T == layer.state_dict()["oni_T4"] == 4


def test_state_dicts_can_be_averaged():
    online, target = oni.ONILinear(4, 3), oni.ONILinear(4, 3)
    wanted = target.weight.lerp(online.weight, 0.005)
    old, new = target.state_dict(), online.state_dict()
    target.load_state_dict({key: 0.995 * old[key] + 0.005 * new[key] for key in new})
    assert_close(target.weight, wanted)


# In other people's code


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_leaves_oni_in_float32(case, dtype):
    layer, x = case
    W = oni.orthogonalize(layer.weight, 5)
    dW = torch.randn_like(W)
    wanted = torch.autograd.grad(W, layer.weight, dW)
    with torch.autocast(x.device.type, dtype):
        oni.hold(layer)
        cast_W = oni.orthogonalize(layer.weight, 5)
        assert_close(cast_W, W, atol=0, rtol=0)
        assert_close(torch.autograd.grad(cast_W, layer.weight, dW), wanted, atol=0, rtol=0)
        y = layer(x)
        assert y.dtype == dtype
        assert torch.equal(y, output_with(layer, oni.orthogonalize(layer.weight, 2), x))
    assert_current(layer, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_orthogonalized_in_float32(case, dtype):
    layer, x = (item.to(dtype) for item in case)
    W = oni.orthogonalize(layer.weight.float(), 2).to(dtype)
    assert torch.equal(layer(x), output_with(layer, W, x))
    layer(x).sum().backward()
    assert layer.weight.grad.dtype == dtype


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("T", [0, 1, 3, 6])
def test_second_derivatives_are_right(case, T, held):
    layer, x = (item.double() for item in case)
    layer.T = T
    if held:
        oni.hold(layer)
    inputs = x.requires_grad_(), layer.weight

    def penalty_gradient(y):  # y.sum() is linear in W, where once_differentiable would stay silent
        first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    wanted = penalty_gradient(output_with(layer, autograd_oracle(layer.weight, T), x))
    assert_close(penalty_gradient(layer(x)), wanted)


@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 3, 6)])
@pytest.mark.parametrize("bias", [False, True])
def test_linear_is_a_drop_in(shape, bias):
    plain, layer, x = nn.Linear(6, 4, bias), oni.ONILinear(6, 4, bias, T=3), torch.randn(shape)
    layer.load_state_dict(plain.state_dict())
    plain.weight.data = svd_oracle(plain.weight, 3).float()
    assert_close(layer(input=x).relu_(), plain(x).relu_())
    assert isinstance(layer, nn.Linear) and repr(layer).endswith("T=3)")


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1, "bias": False},
        {"dilation": 2, "padding": "same"},
        {"groups": 2, "padding": 1, "padding_mode": "circular"},
    ],
)
def test_conv_is_a_drop_in(options):
    plain, layer = nn.Conv2d(4, 6, 3, **options), oni.ONIConv2d(4, 6, 3, T=3, **options)
    layer.to(memory_format=torch.channels_last).load_state_dict(plain.state_dict())
    plain.weight.data = svd_oracle(plain.weight, 3).float()
    for x in (torch.randn(2, 4, 8, 8), torch.randn(4, 8, 8)):
        assert_close(layer(x), plain(x))


def test_meta_device_and_skip_init():
    layer = oni.ONILinear(6, 4, device="meta")
    oni.hold(layer)
    layer(torch.empty(3, 6, device="meta"))
    assert layer(torch.empty(3, 6, device="meta")).shape == (3, 4)
    assert nn.utils.skip_init(oni.ONILinear, 6, 4, T=3).T == 3
    assert nn.utils.skip_init(oni.ONIConv2d, 6, 4, 3, T=3).T == 3


def test_inference_mode_then_training(case):
    layer, x = case
    with torch.inference_mode():
        oni.hold(layer)
        assert_current(layer, x)
    layer(x).square().sum().backward()
    assert layer.weight.grad.any()


WRAPPERS = {
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x),
    "trace": lambda layer, x: torch.jit.trace(layer, x)(x),
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "vjp": lambda layer, x: torch.func.vjp(layer, x)[0],
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("held", [False, True])
def test_wrappers_keep_output_and_gradient(case, wrapper, held):
    layer, x = (item.double() for item in case)
    if held:
        oni.hold(layer)
    results = [
        (y, torch.autograd.grad(y.square().sum(), layer.weight))
        for y in (WRAPPERS[wrapper](layer, x), layer(x))
    ]
    assert_close(*results)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("how", ["compile", "trace", "export"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_graph_of_a_held_layer_follows_v(case, how, frozen):
    layer, x = (item.double() for item in case)
    oni.hold(layer.requires_grad_(not frozen))
    layer(x)
    torch.compiler.reset()
    graph = {
        "compile": lambda: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        "trace": lambda: torch.jit.trace(layer, x),
        "export": lambda: torch.export.export(layer, (x,)).module(),
    }[how]()
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert_close(graph(x), output_with(layer, svd_oracle(layer.weight, 2), x))
        layer.weight.data.normal_()


def test_a_layer_gives_the_same_output_for_x_plus_a_constant(case):
    layer, x = (item.double() for item in case)
    assert_close(layer(x + 7), layer(x))


def test_export(case):
    layer, x = case
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert_close(torch.export.load(file).module()(x), layer(x))


@pytest.mark.parametrize("held", [False, True])
def test_functional_ensembles(case, held):
    layer, x = (item.double() for item in case)
    if held:
        oni.hold(layer)
    Vs = torch.randn(3, *layer.weight.shape).to(x).requires_grad_()

    def loss(V):
        return torch.func.functional_call(layer, {"weight": V}, x).square().sum()

    total = sum(output_with(layer, autograd_oracle(V, 2), x).square().sum() for V in Vs)
    [wanted] = torch.autograd.grad(total, Vs)
    assert_close(torch.vmap(torch.func.grad(loss))(Vs), wanted)
    assert_close(torch.autograd.grad(torch.vmap(loss)(Vs).sum(), Vs)[0], wanted)


def test_transformers_fast_path_does_not_skip_oni():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    oni.apply_oni(block, (-1, -2), 2)
    x = torch.randn(2, 3, 8)
    wanted = block(x)  # with gradients on, there is no fast path
    with torch.no_grad():
        assert_close(block(x), wanted)


# apply_oni


def network():
    head = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 2))
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.Conv2d(2, 2, 2), nn.Flatten(), head)


def converted(model):
    return [n for n, m in model.named_modules() if isinstance(m, oni.ONILinear | oni.ONIConv2d)]


@pytest.mark.parametrize(
    "layers, names",
    [((-2,), ["3.0"]), ((-3,), ["1"]), ((-2, -3), ["1", "3.0"]), ([-1, -4, -1], ["0", "3.3"])],
)
def test_apply_oni_converts_in_place(layers, names):
    model = network()
    plain, parameters, generator = (
        copy.deepcopy(model),
        list(model.parameters()),
        torch.get_rng_state(),
    )
    assert oni.apply_oni(model, layers, 3) is model
    assert converted(model) == names
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), generator)
    for name in names:
        layer = plain.get_submodule(name)
        layer.weight.data = svd_oracle(layer.weight, 3).float()
    x = torch.randn(3, 1, 4, 4)
    assert_close(model(x), plain(x))


@pytest.mark.parametrize("layers", [(-5,), (0,), (2,), (-2, -9)])
def test_apply_oni_refuses_a_missing_position_and_changes_nothing(layers):
    model = network()
    with pytest.raises(ValueError, match="positions are -4 to -1"):
        oni.apply_oni(model, layers, 1)
    assert not converted(model)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(2, 2, 1),
        nn.LazyLinear(2),
        nn.MultiheadAttention(2, 1),  # it reads out_proj.weight, and never calls the layer
        parametrizations.spectral_norm(nn.Linear(2, 2)),
        parametrizations.weight_norm(nn.ConvTranspose1d(2, 2, 1)),
        parametrizations.weight_norm(nn.Embedding(2, 2)),
        nn.LazyConv1d(2, 1),
    ],
)
def test_apply_oni_refuses_what_it_cannot_convert(layer):
    with pytest.raises(ValueError, match="at -2 is no plain"):
        oni.apply_oni(nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(2, 2)), (-2,), 1)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(2, 1), nn.Linear(1, 2)

    def forward(self, weight):
        return weight + self.up(self.down(weight))


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm([2, 3, 3]),
        nn.RMSNorm([2, 3, 3]),
        nn.GroupNorm(1, 2),
        nn.LazyBatchNorm2d(),
        parametrizations.weight_norm(nn.LayerNorm([2, 3, 3])),
    ],
)
@pytest.mark.parametrize(
    "output",
    [
        nn.Linear(2, 2),
        parametrizations.weight_norm(nn.ConvTranspose1d(2, 2, 1)),
        nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "weight", LowRank()),
    ],
)
def test_a_normalization_has_no_position_and_a_parametrized_layer_has_one(norm, output):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Conv2d(2, 2, 2), norm, output)
    assert converted(oni.apply_oni(model, (-2,), 1)) == ["1"]


# remove_oni


@pytest.mark.filterwarnings("ignore:.*(torch.jit|quantiz)")
@pytest.mark.parametrize("T", [0, 2, 7])
def test_remove_oni_gives_plain_layers_that_other_tools_accept(T):
    model, x = oni.apply_oni(network(), (-2, -3), T), torch.randn(3, 1, 4, 4)
    oni.hold(oni.apply_oni(model, (-2,), T))
    wanted, W = model(x), svd_oracle(model[3][0].weight, T).float()
    assert oni.remove_oni(model) is model
    assert repr(model) == repr(network()) and b"oni" not in pickle.dumps(model)
    assert_close(model[3][0].weight, W)

    plain, file = network(), io.BytesIO()
    plain.load_state_dict(model.state_dict())
    torch.jit.save(torch.jit.trace(model, x), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for each in (model, plain, loaded, torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert_close(each(x), wanted)
    prune.l1_unstructured(model[3][0], "weight", 0.5)
    assert_close(model[3][0].weight, W * (W.abs() > W.abs().median()))


def test_remove_oni_leaves_a_tied_weight_and_a_frozen_one_as_they_were():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).requires_grad_(False)
    model[1].weight, x = model[0].weight, torch.arange(5)
    wanted = oni.apply_oni(model, (-1,), 2)(x)
    assert_close(oni.remove_oni(model)(x), wanted)
    assert not model[1].weight.requires_grad


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda m: prune.identity(m, "weight")]
)
def test_remove_oni_refuses_a_wrapped_layer_and_changes_nothing(wrap):
    model = oni.apply_oni(network(), (-2, -3), 1)
    wrap(model[3][0])
    with pytest.raises(ValueError, match=r"3\.0"):
        oni.remove_oni(model)
    assert converted(model) == ["1", "3.0"]
