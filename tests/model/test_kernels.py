"""The Triton kernels match the unfused operations, on a GPU or in Triton's interpreter."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from prefsmith.model import ops

kernels = pytest.importorskip("prefsmith.model.kernels", reason="Triton is not installed")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def create_random_tensor(*shape):
    return torch.randn(*shape, device=DEVICE).requires_grad_()


def create_norm(norm_class, width):
    norm = norm_class(width, eps=0.1)
    norm.weight = torch.nn.Parameter(create_random_tensor(width))
    return norm


@pytest.fixture
def assert_fused_matches_unfused(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(kernels, "_MAX_BACKWARD_PROGRAMS", 2)

    def compare_outputs_and_gradients(operation, *inputs):
        results = []
        for kernel_module in (kernels, None):
            monkeypatch.setattr(
                ops, "_load_kernels", lambda device, kernel_module=kernel_module: kernel_module
            )
            output = operation()
            output_gradient = torch.arange(output.numel(), device=DEVICE).sin().view_as(output)
            results.append([output, *torch.autograd.grad(output, inputs, output_gradient)])
        assert type(results[0][0].grad_fn) is not type(results[1][0].grad_fn)
        torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)

    return compare_outputs_and_gradients


@pytest.mark.parametrize("norm_class", [LlamaRMSNorm, Gemma3RMSNorm])
@pytest.mark.parametrize("shape", [(1, 8), (7, 576), (3, 5376)])
def test_fused_rms_norm_matches_unfused(assert_fused_matches_unfused, norm_class, shape):
    norm = create_norm(norm_class, shape[1])
    states = create_random_tensor(*shape)
    assert_fused_matches_unfused(lambda: ops.apply_rms_norm(norm, states), states, norm.weight)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (29, 3, 96), (5, 16, 128)])
def test_fused_rotary_embedding_matches_unfused(assert_fused_matches_unfused, has_norm, shape):
    norm = create_norm(LlamaRMSNorm, shape[2]) if has_norm else None
    states = create_random_tensor(*shape)
    angles = create_random_tensor(shape[0], 1, shape[2] // 2).detach()
    angles = torch.cat([-angles, angles], -1)
    inputs = [states, norm.weight] if norm else [states]
    assert_fused_matches_unfused(
        lambda: ops.apply_rotary_embedding(norm, states, (angles.cos(), angles.sin())), *inputs
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("shape", [(1, 8), (3, 1536)])
def test_fused_gated_activation_matches_unfused(assert_fused_matches_unfused, activation, shape):
    gate, up = create_random_tensor(*shape), create_random_tensor(*shape)
    assert_fused_matches_unfused(lambda: ops.apply_gate(ACT2FN[activation], 3 * gate, up), gate, up)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no GPU")
def test_missing_compiler_falls_back_to_unfused_operations(monkeypatch, caplog):
    def raise_compiler_error(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels.FusedGatedActivation, "apply", raise_compiler_error)
    assert ops._load_kernels.__wrapped__(DEVICE) is None and "C compiler" in caplog.text
