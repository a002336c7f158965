import io

import pytest
import torch

import torch_npu
from drynpu.ops import casts
from helpers import assert_same
from torch_npu import Format, get_npu_format, npu_format_cast


@pytest.fixture
def internal_formats(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    casts._warn_once.cache_clear()


@pytest.mark.parametrize(("rank", "name"), [(0, "ND"), (2, "ND"), (4, "NCHW"), (5, "NCDHW"), (6, "ND")])
def test_a_new_tensor_and_its_views(rank, name):
    tensor = torch.ones([2] * rank, device="npu")
    assert get_npu_format(tensor) is get_npu_format(tensor.view(-1)) is Format[name]
    assert str(get_npu_format(tensor)) == name


def test_internal_formats_are_off_by_default():
    casts._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="Cannot create tensor with internal format"):
        assert get_npu_format(npu_format_cast(torch.ones(2, 2).npu(), Format.FRACTAL_NZ)) == Format.ND


def test_nz_keeps_the_values_and_takes_whole_tiles(internal_formats):
    values = torch.randn(15, 17).half()
    source = values.npu()
    cast = npu_format_cast(source, 29)
    assert (get_npu_format(source), get_npu_format(cast), get_npu_format(cast.t())) == (2, 29, 29)
    assert cast.untyped_storage().nbytes() == 16 * 32 * 2 and npu_format_cast(cast, 29) is cast
    assert get_npu_format(torch.nn.Parameter(cast)) == 29 and get_npu_format(npu_format_cast(cast, source)) == 2
    assert_same(cast, values)
    torch.save(cast, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), values)


def test_nz_needs_two_dimensions(internal_formats):
    with pytest.warns(UserWarning, match="NZ format while dim < 2"):
        assert get_npu_format(npu_format_cast(torch.ones(4).npu(), 29)) == Format.ND


@pytest.mark.parametrize("cast", [npu_format_cast, torch_npu.npu_format_cast_])
def test_a_chain_of_casts(cast, internal_formats):
    tensor = torch.ones(2, 2, 4, 4).npu()
    for wanted, granted in [(2, 2), (3, 3), (2, 0), (4, 4), (0, 0), (29, 29), (0, 0)]:
        tensor = cast(tensor, wanted)
        assert get_npu_format(tensor) == granted


def test_compiled(internal_formats):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def like(tensor, other):
        return npu_format_cast(tensor, int(get_npu_format(other)))

    tensor = torch.randn(2, 3).npu()
    result = like(tensor, npu_format_cast(tensor, 29))
    assert get_npu_format(result) == 29
    assert_same(result, tensor.cpu())


def test_dtype_constants():
    assert (torch_npu.int4, torch_npu.hifloat8, torch_npu.float8_e8m0fnu, torch_npu.float4_e2m1fn_x2) == (
        285,
        290,
        293,
        296,
    )
    values = torch.tensor([1.5, -2.5])
    for name in ("float16", "bfloat16", "float64", "int8", "int64", "bool", "complex64"):
        for dtype in (getattr(torch_npu, name), getattr(torch, name)):
            assert_same(torch_npu.npu_dtype_cast(values.npu(), dtype), values.to(getattr(torch, name)))
