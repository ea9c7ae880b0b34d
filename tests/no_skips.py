"""A pytest plugin for the labs: a test that skips there has checked nothing, so the run fails."""

import pytest


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if skipped := reporter.stats.get("skipped"):
        reporter.ensure_newline()
        for report in skipped:
            reporter.write_line(f"Skipped, which fails the run: {report.nodeid}", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
