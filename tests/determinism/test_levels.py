from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from agreement import findings_of
from helpers import dry_run
from torch_npu.npu import _get_deterministic_level, set_deterministic_level
from torch_npu.npu.npugraph_ex import scope


def test_the_setter_switches_torchs_flag_and_says_so():
    with pytest.warns(UserWarning, match="configured to 'True'"):
        set_deterministic_level(2)
    with pytest.warns(UserWarning, match="please do not use") as caught:
        set_deterministic_level(3)
    assert len(caught) == 1
    assert torch.are_deterministic_algorithms_enabled() and _get_deterministic_level() == 3
    with pytest.warns(UserWarning, match="configured to 'False'"):
        set_deterministic_level(0)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_level_follows_the_flag(level):
    level(3)
    torch.use_deterministic_algorithms(False)
    assert _get_deterministic_level() == 0
    torch.use_deterministic_algorithms(True)
    assert _get_deterministic_level() == 1


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize(("bad", "error"), [(4, RuntimeError), (-1, RuntimeError), (1.0, TypeError), ("1", TypeError)])
def test_a_bad_level_changes_nothing(bad, error, start, level):
    level(start)
    for use in (set_deterministic_level, scope.deterministic):
        with pytest.raises(error, match="supports configuring 0/1/2/3|is an integer"):
            use(bad)
    assert (_get_deterministic_level(), torch.are_deterministic_algorithms_enabled()) == (start, start > 0)


def test_the_setter_takes_pythons_ints_alone(level):
    level(True)
    with pytest.raises(TypeError, match="vendor-signature"):
        level(numpy.int64(3))
    assert _get_deterministic_level() == 1


def test_where_we_promise_more_than_the_card_a_note_says_so(level):
    def noted(function, *args):
        return {rule for rule, _, _ in findings_of(function, *args)[1]}

    assert (noted(level, 2), noted(level, 3)) == ({"level-2-reach"}, set())
    torch._dynamo.reset()
    compiled, x = torch.compile(lambda x: x + 1, backend="eager"), torch.ones(1).npu()
    assert noted(compiled, x) == noted(compiled, x) == set()
    level(1)
    assert noted(compiled, x) == {"level-unguarded"}


@pytest.mark.slow
def test_the_vendors_ascendc_backend_guards_the_level_and_its_default_needs_triton():
    program = """
        import torch
        compiled = torch.compile(lambda x: x + 1, options={{"npu_backend": {!r}}})
        for level in (1, 3):
            torch.npu.set_deterministic_level(level)
            compiled(torch.ones(2).npu())
    """
    default, ascendc = (dry_run(program.format(name)).stderr for name in ("default", "ascendc"))
    for rule in ("[inductor-needs-triton]", "[level-unguarded]"):
        assert rule in default and rule not in ascendc


def test_scopes_nest_restore_and_stay_on_their_thread(level):
    level(1)
    with scope.deterministic(3), scope.limit_core_num(4, 8), ThreadPoolExecutor() as other_thread:
        with pytest.raises(ZeroDivisionError), scope.deterministic(0):
            1 / _get_deterministic_level()
        assert (_get_deterministic_level(), other_thread.submit(_get_deterministic_level).result()) == (3, 1)
    assert _get_deterministic_level() == 1


def test_level_1_orders_accumulating_writes():
    torch.set_num_threads(4)
    places, values = torch.randint(4, (400_000,)).npu(), torch.randn(400_000).npu()
    with scope.deterministic(1):
        sums = [torch.zeros(4).npu().index_put_((places,), values, accumulate=True) for _ in range(5)]
    assert all(total.is_npu and torch.equal(total, sums[0]) for total in sums)
    assert not torch.are_deterministic_algorithms_enabled()
