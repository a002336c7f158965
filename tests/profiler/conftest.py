import pytest


@pytest.fixture(autouse=True)
def fresh_profiler(tmp_path, monkeypatch):
    """In an empty folder, with no handler made and nothing said yet."""
    from drynpu.npu.profiler import folders, messages, session

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ASCEND_WORK_PATH", raising=False)
    monkeypatch.setattr(folders, "_destination", folders._Destination())
    monkeypatch.setattr(session, "_unmeasured_so_far", set())
    messages.warn_once.cache_clear()
