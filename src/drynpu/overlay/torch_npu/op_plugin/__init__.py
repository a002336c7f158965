from drynpu import missing as _missing

__getattr__ = _missing.attribute_hook(__name__)
