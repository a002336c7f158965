import pytest


@pytest.fixture(autouse=True)
def without_the_rules_that_differ_on_purpose(allow, every_dtype):
    allow("channels-last", "float64-downcast")
