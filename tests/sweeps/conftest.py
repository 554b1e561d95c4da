import pytest


@pytest.fixture
def draw_figures():
    """A test that requests this fixture gets the figures."""


@pytest.fixture(autouse=True)
def skip_figures(request, monkeypatch):
    """Drawing the figures takes most of a small sweep's time."""
    for name in () if "draw_figures" in request.fixturenames else ("sensitivity_figure", "curve_figures"):
        monkeypatch.setattr(f"qtorch.sweeps.outputs.write_{name}", lambda *arguments: None)
