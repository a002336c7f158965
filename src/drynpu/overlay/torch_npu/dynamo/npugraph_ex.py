import npugraph_ex as _package
from drynpu import missing as _missing

_missing.alias_package(_package, __name__)
