from drynpu.device import missing as _missing
from drynpu.device.runtime.streams import Event, ExternalEvent, ExternalStream, Stream, SyncLaunchStream

__getattr__ = _missing.attribute_hook(__name__)
