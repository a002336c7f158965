from drynpu.npu.utilities.flops import FlopsCounter, _FlopsCounter
