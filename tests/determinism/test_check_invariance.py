import collections
import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F

import drynpu


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def batch():
    return torch.randn(4, 3, 8).npu()


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    values: torch.Tensor


class Cyclic:
    def __init__(self, values):
        self.me, self._values = self, values


FORMS = {
    "dataclass": Scores,
    "slots": Slotted,
    "object": Cyclic,
    "namespace": lambda x: types.SimpleNamespace(values=x),
    "mapping": lambda x: collections.UserDict(values=x),
    "deque": lambda x: collections.deque([x]),
    "numpy": lambda x: x.cpu().numpy(),
    "numpy strings": lambda x: x.cpu().numpy().astype(str),
    "lists": lambda x: x.tolist(),
    "strings": lambda x: [repr(row.tolist()) for row in x],
    "ragged": lambda x: [row[row > 0] for row in x],
    "sparse": lambda x: x.cpu().to_sparse(),
    "nested": lambda x: torch.nested.as_nested_tensor(list(x.cpu()), layout=torch.jagged),
    "conjugate": lambda x: torch.complex(x.cpu(), x.cpu()).conj(),
    "float8": lambda x: x.cpu().to(torch.float8_e4m3fn),
    "batch last": lambda x: x.movedim(0, -1),
    "distribution": lambda x: torch.distributions.Normal(x, 1.0),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_output_is_compared(form, batch):
    assert drynpu.check_invariance(lambda x: (x * 2, FORMS[form](x * 3), None, "text"), batch)
    verdict = drynpu.check_invariance(lambda x: (x * 2, FORMS[form](x - x.mean(0))), batch)
    assert not verdict and verdict.output.startswith("output[1]") and verdict.operator == "aten.mean"


@pytest.mark.parametrize(
    "second", [torch.sum, len, lambda x: x.sum().item(), lambda x: x.to(torch.half if len(x) > 1 else x.dtype)]
)
def test_an_output_of_the_whole_batch_has_to_stay_the_same(second, batch):
    verdict = drynpu.check_invariance(lambda x: {"rows": x * 2, "other": second(x)}, batch)
    assert not verdict and "in output['other']" in str(verdict)


@pytest.mark.parametrize(
    ("second", "why"),
    [
        (lambda x: x[..., : len(x) + 1], r"its shape is \[1, 3, 2\] alone"),
        (lambda x: (row for row in x), "it is a generator"),
        (lambda x: {x.sum().item()}, "it is a set"),
        (lambda x: dict(enumerate(x)), "it has other parts"),
        (lambda x: x.to("meta"), "it is a meta tensor"),
    ],
)
def test_an_output_that_cannot_be_compared_is_refused(second, why, batch):
    with pytest.raises(ValueError, match=rf"cannot compare output\[1\]: {why}"):
        drynpu.check_invariance(lambda x: (x * 2, second(x)), batch)


def test_an_output_that_the_next_run_overwrites():
    buffer = torch.zeros(4, 8)
    assert not drynpu.check_invariance(lambda x: buffer.fill_(len(x))[: len(x)], torch.randn(4, 8))


def test_a_difference_beside_a_nan_has_a_size(batch):
    verdict = drynpu.check_invariance(lambda x: torch.cat([x * torch.nan, x * 0 + len(x)], 1), batch)
    assert verdict.largest_difference == 3


def routed(x):
    rows = x.reshape(-1, x.shape[-1])
    order = rows.sum(1).argsort()
    return (rows[order] * 2)[order.argsort()].view_as(x)


def experts(x, work=lambda rows, number: rows * (number + 2)):
    rows = x.flatten(0, 1)
    chosen, result = rows[:, :6].argmax(1), torch.zeros_like(rows)
    for number in chosen.unique().tolist():
        (places,) = torch.where(chosen == number)
        result.index_add_(0, places, work(rows[places], number))
    return result.view_as(x)


def beside_a_statistic(x):
    x.std()
    return x.cumsum(0)


def written_in_parts(x):
    result = torch.empty_like(x)
    result[:, :1] = x[:, :1].softmax(0)
    result[:, 1:] = x[:, 1:] * 2
    return result + 1


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: routed(x) / x.abs().max(), "max"),
        (lambda x: routed(x).softmax(0), "_softmax"),
        (lambda x: experts(x).cumsum(0), "cumsum"),
        (lambda x: experts(x, lambda rows, number: rows * 2 - rows.mean(0)), "mean"),
        (beside_a_statistic, "cumsum"),
        (written_in_parts, "_softmax"),
        (lambda x: x / x.amax().item(), "amax"),
        (lambda x: x * (x > x.median()), "median"),
        (lambda x: x.flip(0) * 2, "flip"),
        (lambda x: x + x.roll(1, 0), "roll"),
        (lambda x: x.sin() + 1 if len(x) > 1 else x.sin(), "add"),
        (lambda x: F.dropout(x), "native_dropout"),
        (lambda x: (x > 0).long().cumsum(0) * 2, "cumsum"),
    ],
)
def test_the_operator_that_causes_the_difference_is_named(function, operator, batch):
    assert drynpu.check_invariance(function, batch).operator == f"aten.{operator}"


def test_routing_alone_changes_nothing(batch):
    assert drynpu.check_invariance(lambda x: experts(routed(x)), batch)


def test_buffers_generators_and_arguments_are_left_as_they_were(batch):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout()).npu()
    before = copy.deepcopy([model.state_dict(), batch, torch.npu.get_rng_state()])
    verdict = drynpu.check_invariance(lambda x: model(x.mul_(2)), batch)
    assert verdict.module == "0 (BatchNorm1d)"
    torch.testing.assert_close([model.state_dict(), batch, torch.npu.get_rng_state()], before, rtol=0, atol=0)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_stays_compiled(fullgraph):
    runs = []

    def counting(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x / x.abs().max(), backend=counting, dynamic=False, fullgraph=fullgraph)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in (4, 5, 6):
            assert drynpu.check_invariance(compiled, torch.randn(size, 8).npu()).operator == "aten.max"
        runs.clear()
        assert compiled(torch.randn(9, 8).npu()).is_npu and runs


def test_a_difference_of_the_compilers_own_is_blamed_on_no_operator(batch):
    compiled = torch.compile(lambda x: x * 2, backend=lambda graph, _: lambda *args: [y + len(y) for y in graph(*args)])
    for _ in range(2):
        verdict = drynpu.check_invariance(compiled, batch)
        assert not verdict and verdict.operator is None


def test_the_check_needs_no_kernel_that_the_card_lacks():
    assert drynpu.check_invariance(torch.view_as_real, torch.randn(3, 2, dtype=torch.complex64).npu())


def test_a_higher_order_operator_gets_a_verdict(batch):
    assert not drynpu.check_invariance(
        lambda x: torch.cond(x.isfinite().all(), lambda: x.cumsum(0), lambda: x * 2), batch
    )
    assert torch.equal(torch.cond(batch.isfinite().all(), lambda: batch + 1, lambda: batch * 2), batch + 1)
