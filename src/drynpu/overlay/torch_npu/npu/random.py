from drynpu import missing as _missing
from drynpu.state.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)

__getattr__ = _missing.attribute_hook(__name__)
