"""Runs transformers' own model tests on the CPU and on the simulated card, and prints the tests that differ.

python tools/run_transformers_tests.py TRANSFORMERS llama bert vit

TRANSFORMERS is a checkout of huggingface/transformers; its sdist lacks the model tests. The rate is taken over the
tests that pass on the CPU. Those that transformers skips on npu are listed, and it is given with and without them.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import outcome_journal

NOT_RUN = "failed", "it did not run"
# The pipeline tests download their models, and transformers itself marks them as not running on the device.
OFFLINE = {"HF_HUB_OFFLINE": "1", "RUN_PIPELINE_TESTS": "0", "RUN_SLOW": "0"}


def run_side(device, checkout, files, folder, retry):
    """Runs the tests that the journal lacks, going on after each crash, and gives every outcome."""
    journal, log = folder / f"{device}.jsonl", folder / f"{device}.log"
    command = [sys.executable, "-m", "pytest", *files, "-p", "outcome_journal", f"--journal={journal}", "--tb=short"]
    command += ["--drynpu", "--drynpu-devices=2"] if device == "npu" else []
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, **OFFLINE, "TRANSFORMERS_TEST_DEVICE": device, "PYTHONPATH": path}
    click.echo(f"Running on {device}; the output goes to {log}", err=True)
    before = outcome_journal.read(journal)
    while True:
        with log.open("a") as output:
            words = command + ["--journal-retry"] * retry
            status = subprocess.run(words, cwd=checkout, env=env, stdout=output, stderr=output).returncode
        outcomes = outcome_journal.read(journal)
        if status in (0, 1, 5):  # 5: nothing was left to run
            return outcomes
        if status > 0 or (outcomes == before and not retry):
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
            raise click.ClickException(f"pytest ended with status {status} on {device}:\n{last_lines}")
        click.echo(f"pytest was killed by signal {-status} on {device}; going on", err=True)
        before, retry = outcomes, False


def show(title, outcomes):
    if outcomes:
        click.echo(f"{title}:")
    for name, detail in outcomes.items():
        click.echo(f"    {name}: {detail}")


def compare(cpu, npu):
    """Prints the differences, and gives the pass rate, with a skip on npu counted as no pass."""
    expected = {name: npu.get(name, NOT_RUN) for name, (outcome, _) in cpu.items() if outcome == "passed"}
    if not expected:
        raise click.ClickException("no test passed on the CPU")
    npu_only = {name: npu[name] for name in npu if cpu.get(name, ["skipped"])[0] == "skipped"}
    for title, tests, wanted in (
        ("Pass on the CPU, fail on npu", expected, "failed"),
        ("Pass on the CPU, skipped on npu", expected, "skipped"),
        ("Skipped on the CPU, fail on npu", npu_only, "failed"),
    ):
        show(title, {name: detail for name, (outcome, detail) in tests.items() if outcome == wanted})
    on_cpu, counts, extra = (Counter(outcome for outcome, _ in side.values()) for side in (cpu, expected, npu_only))
    click.echo(f"CPU: {on_cpu['passed']} passed, {on_cpu['failed']} failed, {on_cpu['skipped']} skipped.")
    click.echo(f"Of those skipped, on npu: {extra['passed']} passed, {extra['failed']} failed.")
    click.echo(
        f"Of those passed, on npu: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped."
    )
    rate, ran = 100 * counts["passed"] / len(expected), counts["passed"] + counts["failed"]
    click.echo(f"Pass rate {rate:.1f}%; {100 * counts['passed'] / max(ran, 1):.1f}% without the skips.")
    return rate


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--results",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep outcomes and logs here. A later run repeats only the failures on npu, and what is missing.",
)
@click.option("--min-rate", type=click.FloatRange(0, 100), default=95, show_default=True, help="Exit with 1 below it.")
def main(checkout, models, results, min_rate):
    files = tuple(f"tests/models/{model}/test_modeling_{model}.py" for model in models)
    if missing := next((file for file in files if not (checkout / file).is_file()), None):
        raise click.ClickException(f"{checkout} has no {missing}")
    folder = results or Path(tempfile.mkdtemp(prefix="transformers-tests-"))
    folder.mkdir(parents=True, exist_ok=True)
    npu, cpu = (run_side(device, checkout, files, folder, retry=device == "npu") for device in ("npu", "cpu"))
    cpu, npu = ({name: side[name] for name in side if name.startswith(files)} for side in (cpu, npu))
    sys.exit(compare(cpu, npu) < min_rate)


if __name__ == "__main__":
    main()
