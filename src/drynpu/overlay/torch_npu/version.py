from drynpu.ascend import TORCH_NPU_VERSION as __version__
