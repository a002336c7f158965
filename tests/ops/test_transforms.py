"""torch.func.grad works on every differentiable operator. Other transforms are right, or refuse by name."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import torch_npu
from drynpu.ops.families import OPERATORS
from helpers import assert_same
from operator_cases import CASES, to_double, to_npu

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("case", [case for case in CASES if OPERATORS[case.overload].backward], ids=str),
]


def losses(case):
    """Of the first argument: the loss on the card with that argument, then the same for the naive formula."""
    first, *args, kwargs = case.arguments()
    operator, on_card = getattr(torch_npu, OPERATORS[case.overload].name), (to_npu(args), to_npu(kwargs))

    def loss(results):
        return tree_leaves(results)[0].float().sin().sum()

    return (
        (lambda x: loss(operator(x, *on_card[0], **on_card[1])), to_npu(first)),
        (lambda x: loss(case.naive(x, *to_double(args), **to_double(kwargs))), to_double(first)),
    )


def check(case, transform):
    on_card, naive = losses(case)
    actual = transform(*on_card)
    assert_same(actual.float(), transform(*naive).float(), rtol=5e-2, atol=5e-2)


def test_grad(case):
    check(case, lambda loss, x: torch.func.grad(loss)(x))


def test_vjp(case):
    check(case, lambda loss, x: torch.func.vjp(loss, x)[1](torch.ones((), device=x.device))[0])


def jvp(loss, x):
    return torch.func.jvp(loss, (x,), (torch.ones_like(x),))[1]


def dual(loss, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def jvp_of_grad(loss, x):
    return jvp(torch.func.grad(loss), x)


def grad_of_grad(loss, x):
    return torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)


def double_backward(loss, x):
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() + x.sum(), x)[0]


def vmap(loss, x):
    return torch.func.vmap(loss)(torch.stack([x, x / 2]))


def vmap_of_grad(loss, x):
    return vmap(torch.func.grad(loss), x)


def functionalize(loss, x):
    return torch.func.functionalize(loss)(x)


@pytest.mark.parametrize(
    "transform", [jvp, dual, jvp_of_grad, grad_of_grad, double_backward, vmap, vmap_of_grad, functionalize]
)
def test_another_transform(case, transform):
    try:
        check(case, transform)
    except RuntimeError as refusal:
        assert any(words in str(refusal) for words in ("forward AD with ", "no double backward", "for npu::"))
