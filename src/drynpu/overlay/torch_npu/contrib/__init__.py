from drynpu import missing as _missing


def __getattr__(name: str) -> object:
    if name == "transfer_to_npu":  # it changes torch for good, so looking for it must not import it
        raise AttributeError("torch_npu.contrib.transfer_to_npu has to be imported before it is used.")
    return _missing.attribute_hook(__name__)(name)
