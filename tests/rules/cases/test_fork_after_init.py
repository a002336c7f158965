# https://github.com/vllm-project/vllm-ascend/issues/4502
# Once the parent has initialised the device, a multiprocessing fork child cannot.
import multiprocessing

import torch

import torch_npu


def test_forked_child_cannot_initialise():
    torch.npu.init()
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def child():
        try:
            torch_npu.npu.get_soc_version()
            writer.send(("no error", ""))
        except Exception as error:
            writer.send((type(error).__name__, str(error)))

    process = context.Process(target=child)
    process.start()
    try:
        assert reader.poll(60)
        kind, text = reader.recv()
    finally:
        process.kill()
        process.join()
    assert kind == "RuntimeError"
    assert "forked subprocess" in text
