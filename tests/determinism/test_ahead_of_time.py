"""AOTInductor is refused by name for the npu, and the way that the refusal names gives eager's value."""

import pytest
import torch
import torch._inductor

from helpers import assert_same


class Moving(torch.nn.Module):
    def forward(self, x):
        return (x.npu() * 2).cpu()


@pytest.mark.parametrize(("model", "device"), [(torch.nn.Tanh(), "npu"), (Moving(), "cpu")])
def test_compiling_is_refused(model, device, tmp_path):
    inputs = (torch.ones(2, device=device),)
    program = torch.export.export(model, inputs)
    with pytest.raises(NotImplementedError, match="AOTInductor"):
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    with pytest.raises(NotImplementedError, match="AOTInductor"):
        torch._inductor.aot_compile(program.module(), inputs)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_exported_module_compiles():
    model, x = torch.nn.Linear(4, 4).npu(), torch.randn(2, 4).npu()
    assert_same(torch.compile(torch.export.export(model, (x,)).module())(x), model(x).cpu())


@pytest.mark.slow
def test_a_model_for_the_host_takes_no_npu_tensor(tmp_path):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    program = torch.export.export(model, (x,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    package = torch._inductor.aoti_load_package(path)
    library = torch._export.aot_load(torch._inductor.aot_compile(program.module(), (x,)), "cpu")
    for loaded in (package, library):
        torch.testing.assert_close(loaded(x), model(x))
        with pytest.raises(NotImplementedError, match="AOTInductor"):
            loaded(x.npu())
    with pytest.raises(NotImplementedError, match="AOTInductor"):
        package.load_constants(model.npu().state_dict(), check_full_update=False)
