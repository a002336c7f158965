import json

import pytest

from helpers import DRYNPU, run


@pytest.fixture(scope="session")
def dry(tmp_path_factory):
    """`drynpu run` with these words. What it returns has the JSON report as `.report`."""

    def dry(*words, **options):
        report = tmp_path_factory.mktemp("report") / "report.json"
        done = run(*DRYNPU, "run", "--report", report, *words, **options)
        done.report = json.loads(report.read_text())
        return done

    return dry
