from drynpu.device.utilities.flops import FlopsCounter, _FlopsCounter
