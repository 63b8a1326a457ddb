"""Pictures with several lines, as only the benchmarks draw them."""

import pytest

from aiocoll._cli._plot import draw


@pytest.mark.filterwarnings("error")
def test_what_is_drawn(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    draw(tmp_path / "sweep.pdf", {"title": {"a": {4096: 4, 0: 1, 1024: 2}, "b": {1024: 8}}})
    latency, bandwidth = figures[0].axes
    assert latency.lines[0].get_xydata().tolist() == [[1024, 2], [4096, 4]]
    assert bandwidth.lines[0].get_xydata().tolist() == [[1024, 0.512], [4096, 1.024]]
    assert [text.get_text() for text in latency.get_legend().get_texts()] == ["a", "b"]
    assert [text.get_text() for text in latency.get_xticklabels()] == ["1\nKiB", "4\nKiB"]
