import pytest
from hypothesis import given
from hypothesis import strategies as st

from drynpu import DrynpuError
from drynpu.settings import MAX_MEMORY, MIN_MEMORY, Settings, parse_size


@pytest.mark.parametrize("text", ["8GiB", "8G", "8 gb", " 8.0g ", "8192MB", "8589934592", "\uff18GB", 2**33])
def test_sizes(text):
    assert Settings.read(memory=text).memory == 2**33


@pytest.mark.parametrize("text", ["", "8", "0G", "-8G", "lots", "8GG", "1e9", "nan", "1,5G", "999TB", "9" * 5000])
def test_sizes_that_make_no_sense(text):
    with pytest.raises(DrynpuError, match="such as 8GiB"):
        Settings.read(memory=text)


@given(st.text() | st.from_regex(r"\d+\.?\d* ?[kmgtKMGT]?i?[bB]?", fullmatch=True))
def test_any_text_is_a_size_in_range_or_a_clear_error(text):
    try:
        assert MIN_MEMORY <= parse_size(text) <= MAX_MEMORY
    except DrynpuError as error:
        assert "8GiB" in str(error)


@pytest.mark.parametrize("text", ["910B3", "910b3", "Ascend910B3", "ascend 910b3", "ASCEND_910B3"])
def test_chips(text):
    assert Settings.read(chip=text).chip.soc_version == 223


@pytest.mark.parametrize("text", ["910B", "A100", ""])
def test_unknown_chips(text):
    with pytest.raises(DrynpuError, match="Choose one of 910B1"):
        Settings.read(chip=text)


@pytest.mark.parametrize("count", [0, -1, 33, "two", 1.5, True])
def test_bad_device_counts(count):
    with pytest.raises(DrynpuError, match="from 1 to 32"):
        Settings.read(devices=count)


def test_an_argument_beats_its_variable_and_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DRYNPU_CHIP", "nonsense")
    assert Settings.read(chip="910B4").memory == 32 * 2**30
    with pytest.raises(DrynpuError, match="DRYNPU_CHIP: unknown chip"):
        Settings.read()
