import pytest
import torch

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def assert_matches(assert_near):
    """An operator's output and every gradient, against its reference on the same inputs in float64."""

    def check(operator, reference, inputs, tolerance=None):
        tolerance = tolerance or max(TOLERANCES[each.dtype] for each in inputs)
        ours = [each.detach().requires_grad_() for each in inputs]
        exact = [each.detach().double().requires_grad_() for each in inputs]
        output, expected = operator(*ours), reference(*exact)
        assert_near(output, expected, tolerance, "output")
        cotangent = torch.randn_like(output)
        gradients = torch.autograd.grad(output, ours, cotangent)
        for number, wanted in enumerate(torch.autograd.grad(expected, exact, cotangent.double())):
            assert_near(gradients[number], wanted, tolerance, f"gradient {number}")

    return check
