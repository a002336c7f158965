from drynpu.determinism.scope import deterministic, limit_core_num
