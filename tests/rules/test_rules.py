import gc
import re

import pytest
import torch
import torch.nn.functional as F

from drynpu.ascend import rules
from helpers import assert_same, dry_run


def on_npu(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype).npu()


INDEX = torch.tensor([0])
# The rule, the card's phrase, the arguments, and the call.
REFUSALS = [
    ("float64-kernel", "EZ1001.*DT_DOUBLE", lambda: on_npu(2, dtype=torch.float64), lambda x: x.repeat_interleave(2)),
    ("float64-kernel", "aclnnExpm1 failed", lambda: on_npu(2, dtype=torch.float64), torch.expm1),
    ("complex-kernel", "aclnnIndex failed", lambda: on_npu(2, dtype=torch.complex64), lambda x: x[INDEX]),
    ("complex-kernel", "DT_COMPLEX128", lambda: on_npu(2, dtype=torch.complex128), lambda x: x.gather(0, INDEX.npu())),
    ("unsigned-kernel", "DT_UINT64", lambda: on_npu(2, dtype=torch.uint64), lambda x: x * 2),
    ("float8-cast", "561103", lambda: on_npu(2, dtype=torch.float8_e4m3fn), lambda x: x.float()),
    ("copy-rank", "8 dimensions", lambda: on_npu(*[2] * 9), lambda x: x.transpose(0, 8).reshape(-1)),
    ("channels-last", "preserve_format", lambda: on_npu(2, 2, 2, 2), lambda x: x.to(memory_format=torch.channels_last)),
    (
        "channels-last",
        "contiguous memory format",
        lambda: on_npu(2, 2, 2, 2),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ),
    (
        "sdpa-mask-dtype",
        "Expected attn_mask dtype",
        lambda: on_npu(1, 1, 4, 4, dtype=torch.float16),
        lambda x: F.scaled_dot_product_attention(x, x, x, x.float()),
    ),
]


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize(("rule", "phrase", "make", "call"), REFUSALS)
def test_refusals_have_the_cards_phrase_then_our_cure(rule, phrase, make, call, backend):
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match=phrase) as refusal:
        (torch.compile(call, backend=backend, fullgraph=True) if backend else call)(make())
    assert "ERR0" in str(refusal.value) and f"[{rule}]" in str(refusal.value)
    if not backend:
        assert str(refusal.value).splitlines()[-1] == f"drynpu: {rules.RULES[rule].cure} [{rule}]"


@pytest.mark.parametrize(
    ("phrase", "call"),
    [
        (
            "Only c10::MemoryFormat::Contiguous",
            lambda: torch.empty(2, 2, 2, 2, device="npu", memory_format=torch.channels_last),
        ),
        ("preserve_format", lambda: torch.nn.Conv2d(2, 2, 2).to("npu", memory_format=torch.channels_last)),
        ("8 dimensions", lambda: on_npu(*[2] * 9).transpose(0, 8).cpu()),
        ("DT_UINT64", lambda: torch.zeros(2, dtype=torch.uint64, device="npu")),
        ("ERR01002", lambda: torch.randint(9, (2,), dtype=torch.uint64, device="npu")),
        ("not currently supported on the NPU", lambda: torch.eye(2).to_sparse().npu() @ on_npu(2, 2)),
    ],
)
def test_more_refusals(phrase, call):
    with pytest.raises(RuntimeError, match=phrase):
        call()


def test_complex_tensors_need_jit_compile_off():
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        with pytest.raises(RuntimeError, match="do not support Complex dtype"):
            torch.empty(2, dtype=torch.complex64, device="npu")
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


def test_the_neighbours_of_each_rule_run():
    wide, image = torch.randn(2, 2).double(), torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
    assert_same(wide.npu() * wide.npu() + 1, wide * wide + 1)
    assert_same(wide.cfloat().npu().abs(), wide.cfloat().abs())
    assert_same(on_npu(*[2] * 8).transpose(0, 7).contiguous(), torch.ones([2] * 8))
    assert_same(on_npu(*[2] * 9).view(-1), torch.ones(512))
    for call in (
        lambda x: F.group_norm(x, 2),
        lambda x: F.pad(x, (1, 1)),
        lambda x: x.clone(memory_format=torch.channels_last),
    ):
        assert_same(call(image.npu()), call(image))
    assert_same(image.npu().contiguous(memory_format=torch.channels_last), image)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("rank", "call"),
    [
        (5, lambda x: x.repeat(1, 2, 1, 3, 1)),
        (8, lambda x: x.tile(2)),
        (8, lambda x: x.repeat_interleave(3, 1)),
        (8, lambda x: x.transpose(0, 7).repeat_interleave(3, -1)),
    ],
)
def test_dimensions_that_only_torchs_composites_add_do_not_count(rank, call, backend):
    torch._dynamo.reset()
    on_cpu = torch.randn([2] * rank, requires_grad=True)
    on_card = on_cpu.detach().npu().requires_grad_()
    actual, expected = (torch.compile(call, backend=backend) if backend else call)(on_card), call(on_cpu)
    actual.square().sum().backward(), expected.square().sum().backward()
    assert_same(actual, expected)
    assert_same(on_card.grad, on_cpu.grad)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_conversion_that_names_no_device_is_downcast(compiled):
    def dtypes(narrow, wide):
        return narrow.double(), narrow.to(torch.float64), wide.double(), narrow.to("npu", torch.float64)

    results = (torch.compile(dtypes, backend="aot_eager") if compiled else dtypes)(
        on_npu(2), on_npu(2, dtype=torch.float64)
    )
    assert [(x.device.type, x.element_size()) for x in results] == [("npu", 4), ("npu", 4), ("npu", 8), ("npu", 8)]


@pytest.mark.parametrize(
    ("width", "options", "builds_scores"),
    [
        (8, {}, False),
        (8, {"dropout_p": 0.5}, False),
        (8, {"attn_mask": torch.ones(512, 512, dtype=torch.bool)}, False),
        (8, {"attn_mask": torch.ones(1, 512)}, True),
        (6, {}, True),
    ],
)
def test_attention_takes_the_cards_memory(width, options, builds_scores):
    query = on_npu(1, 4, 512, width)
    options = {name: value.npu() if torch.is_tensor(value) else value for name, value in options.items()}
    gc.collect()  # or an earlier test's garbage may be freed in the middle
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    result = F.scaled_dot_product_attention(query, query, query, **options)
    assert torch.npu.memory_allocated() - before >= result.nbytes
    assert (torch.npu.max_memory_allocated() - before > 4 * 512 * 512) == builds_scores


FALLBACKS = """
import torch
torch.library.define("mine::triple", "(Tensor x) -> Tensor")
torch.library.impl("mine::triple", "cpu", lambda x: x * 3)
x = torch.eye(2).npu() + 1
for _ in range(2):
    print(torch.lgamma(x).device, torch.linalg.det(x).item(), torch.linalg.qr(x).Q.device, torch.ops.mine.triple(x[0]))
"""


def test_a_host_fallback_gives_one_notice_for_each_operator():
    done = dry_run(FALLBACKS)
    assert done.stdout == "npu:0 3.0 npu:0 tensor([6., 3.], device='npu:0')\n" * 2
    noticed = re.findall(r"'(\S+)' has no NPU kernel and will fall back to run on the CPU", done.stderr)
    assert noticed == ["aten::lgamma", "aten::_linalg_det", "mine::triple"]


def test_host_fallback_can_be_disabled():
    assert "CPU fallback is disabled" in dry_run(FALLBACKS, env={"TORCH_NPU_FALLBACK_CPU_DISABLE": 1}, status=1).stderr


def test_the_docs_alone_never_refuse():
    assert all(rule.severity == "note" for rule in rules.RULES.values() if rule.basis == "docs")
