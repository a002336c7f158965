from helpers import dry_run


def test_the_switch_transfers_an_unedited_script_and_adds_no_finding():
    # Printing converts to float64 inside torch, through a wrapper of the transfer's.
    done = dry_run("import torch; print(torch.ones(2).cuda())", env={"TORCH_TRANSFER_TO_NPU": 1})
    assert done.stdout == "tensor([1., 1.], device='npu:0')\n" and "no findings" in done.stderr
