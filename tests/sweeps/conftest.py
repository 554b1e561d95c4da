import pytest


@pytest.fixture
def skip_figures(monkeypatch):
    """Drawing the figures takes most of a small sweep's time."""
    monkeypatch.setattr("qtorch.sweeps.runner.write_figures", lambda *arguments: None)
