"""An ONI layer in the real tools that look a state dict's keys up on the model, and in ONNX."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import oni

X = torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))


def network(seed, T=2):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 3, 2), nn.Flatten(), nn.Linear(27, 6), nn.ReLU(), nn.Linear(6, 2)
    return oni.apply_oni(nn.Sequential(*layers), (-2, -3), T).eval()


def distributed_checkpoint(source, model):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    checkpoint.save(get_model_state_dict(source), checkpoint_id="saved", no_dist=True)
    checkpoint.load(state := get_model_state_dict(model), checkpoint_id="saved", no_dist=True)
    set_model_state_dict(model, state)
    return model(X)


def functional_call(source, model):
    return torch.func.functional_call(model, source.state_dict(), X, strict=True)


def accelerate(source, model):
    from accelerate import load_checkpoint_and_dispatch

    torch.save(source.state_dict(), "saved.bin")
    return load_checkpoint_and_dispatch(model.to("meta"), "saved.bin", device_map={"": "cpu"})(X)


def tensordict(source, model):
    from tensordict import TensorDict

    with TensorDict.from_module(source, use_state_dict=True).to_module(model, use_state_dict=True):
        return model(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", [distributed_checkpoint, functional_call, accelerate, tensordict])
def test_a_tool_carries_one_models_weights_to_another(tool):
    assert_close(tool(network(0), network(1)), network(0)(X))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo, T", [(True, 2), (True, 7), (False, 0), (False, 2)])
def test_onnxruntime_gives_the_same_outputs(dynamo, T):
    import onnxruntime

    oni.hold(model := network(0, T))
    torch.onnx.export(model, (X,), "model.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    [y] = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X.numpy()})
    assert_close(torch.from_numpy(y), model(X))


def test_no_operation_is_one_that_cuda_compiles_at_run_time():
    """PyTorch's jiterator has complex and special functions; exp2 is the one within reach."""
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            used.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Recorder():
        network(0)(X).sum().backward()
    assert "mm" in used and "exp2" not in used


def test_the_unit_of_the_norm_changes_no_bit():
    for power in range(-8, 9):
        V = 10.0**power * torch.randn(6, 20, generator=torch.Generator().manual_seed(0))
        Vc = V - V.mean(dim=1, keepdim=True)
        assert oni.orthogonalize(V, 0).equal(Vc / torch.linalg.matrix_norm(Vc @ Vc.T).sqrt())


def test_what_the_docs_say_of_decay_and_of_zeroing_a_column():
    layer = network(0)[2]
    halved, zeroed = copy.deepcopy(layer), layer.weight.detach().clone()
    halved.weight.data /= 2
    zeroed[:, 0] = 0
    assert halved(X.flatten()[:27]).equal(layer(X.flatten()[:27]))
    assert oni.orthogonalize(zeroed, 2)[:, 0].all()
    zeroed[:, 0] = zeroed[:, 1:].mean(dim=1)
    assert oni.orthogonalize(zeroed, 2)[:, 0].abs().max() < 1e-7
