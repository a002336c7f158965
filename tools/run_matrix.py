"""Runs the tests on each supported build of torch, in an environment of its own, and prints a table.

CPU builds come from conda-forge, through micromamba. Without micromamba, and for CUDA builds, torch comes from
pip, for the Python that runs this script. Arguments after `--` go to pytest.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
DESCRIBE = "import platform, torch; print(platform.python_version(), 'CUDA' if torch.version.cuda else 'CPU')"


class Build(NamedTuple):
    torch: str
    conda_python: str | None = None


BUILDS = {
    "2.7.1": Build("2.7.1", "3.10"),
    "2.8.0": Build("2.8.0", "3.11"),
    "2.9.1": Build("2.9.1", "3.12"),
    "2.10.0": Build("2.10.0", "3.11"),
    "2.11.0": Build("2.11.0"),
    "2.12.1": Build("2.12.1", "3.11"),
    "2.13.0": Build("2.13.0"),
    "2.14.1": Build("2.14.1", "3.13"),
    "2.14.1-cuda": Build("2.14.1"),
}


class Environment:
    def __init__(self, build, folder):
        self.build, self.folder = build, folder
        self.python = folder / "bin/python"
        self.log, self.results = Path(f"{folder}.log"), Path(f"{folder}.xml")

    @property
    def variables(self):
        variables = {**os.environ, "OMP_WAIT_POLICY": "passive"}
        variables["PATH"] = os.pathsep.join([str(self.python.parent), os.environ["PATH"]])
        if (self.folder / "conda-meta").exists():
            variables["CONDA_PREFIX"] = str(self.folder)  # where conda's Inductor looks for torch's headers
        return variables

    def run(self, *command, check=True):
        with self.log.open("a") as log:
            return subprocess.run(command, cwd=ROOT, env=self.variables, stdout=log, stderr=log, check=check)

    def prepare(self):
        ready = self.folder / ".ready"
        wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
        if ready.exists() and ready.read_text() == wanted:
            return
        torch, conda_python = self.build
        if not self.python.exists() and conda_python and shutil.which("micromamba"):
            packages = f"pytorch={torch}=cpu*", f"python={conda_python}", "pip"
            self.run("micromamba", "create", "--yes", "--prefix", self.folder, "--channel", "conda-forge", *packages)
        elif not self.python.exists():
            self.run(sys.executable, "-m", "venv", self.folder)
        if not (self.folder / "conda-meta").exists():
            self.run(self.python, "-m", "pip", "install", f"torch=={torch}")
        self.run(self.python, "-m", "pip", "install", "--editable", ".[test]")
        ready.write_text(wanted)

    def test(self, pytest_arguments):
        """The table's cells after the first, and whether all went well."""
        self.log.write_text("")
        self.results.unlink(missing_ok=True)
        try:
            self.prepare()
            self.run(self.python, "-m", "drynpu", "doctor")
        except subprocess.CalledProcessError:
            return [""] * 5 + ["could not be set up"], False
        python, kind = subprocess.check_output([self.python, "-c", DESCRIBE], text=True).split()
        spread = "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"
        options = "-q", "-rfEs", f"--junitxml={self.results}", *spread, *pytest_arguments
        passed = self.run(self.python, "-m", "pytest", *options, check=False).returncode == 0
        return [python, kind, *self.counts(), "pass" if passed else "FAIL"], passed

    def counts(self):
        if not self.results.exists():
            return [""] * 3
        suite = ElementTree.parse(self.results).find("testsuite")
        tests, failures, errors, skipped = (int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped"))
        return [tests - failures - errors - skipped, failures + errors, skipped]


def main():
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", metavar="BUILD", help=f"default: {' '.join(BUILDS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/matrix", help="holds the environments and logs")
    options = parser.parse_args(words[:split])
    if unknown := [name for name in options.builds if name not in BUILDS]:
        parser.error(f"no build is named {unknown[0]}; choose from {', '.join(BUILDS)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    rows, all_passed = [["torch", "Python", "Build", "Passed", "Failed", "Skipped", "Result"], ["---"] * 7], True
    for name in options.builds or BUILDS:
        environment = Environment(BUILDS[name], options.folder.resolve() / name)
        print(f"torch {name}: writing to {environment.log}", file=sys.stderr)
        start = time.monotonic()
        cells, passed = environment.test(words[split + 1 :])
        if not passed:
            print(*environment.log.read_text(errors="replace").splitlines()[-80:], sep="\n", file=sys.stderr)
        print(f"torch {name}: {cells[-1]}, after {time.monotonic() - start:.0f} s", file=sys.stderr)
        rows.append([environment.build.torch, *cells])
        all_passed &= passed
    print(*(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n")
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
