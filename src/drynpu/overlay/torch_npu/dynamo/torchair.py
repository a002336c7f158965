import torchair as _package
from drynpu.device import missing as _missing

_missing.alias_package(_package, __name__)
