from drynpu import missing as _missing
from drynpu.state.streams import Event, ExternalEvent, ExternalStream, Stream, SyncLaunchStream

__getattr__ = _missing.attribute_hook(__name__)
