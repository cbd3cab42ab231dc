"""The job of a command line, without running its task."""

from advjax.cli import study
from tests.cli.commands import in_process


def compose_job(directory, monkeypatch, *overrides):
    jobs = []
    monkeypatch.setattr(study, "run", jobs.append)
    in_process(directory, monkeypatch, *overrides)
    return jobs[0]
