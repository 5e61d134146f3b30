"""The HTML report, as a browser sees it."""

import math
import sys

import numpy as np
import pytest
import torch
from matplotlib import image
from torch.utils.data import DataLoader

import ledger
from ledger.reading.queries.cards import step_cards
from ledger.reading.report import write_report
from ledger.reading.report.charts import loss_chart
from ledger.reading.report.curve import curve
from ledger.reading.scan.history import open_history
from tests.helpers.pages import Page, browse, needs_browser
from tests.helpers.reading_runs import HOSTILE_KEYS, KEYS, log_series, train
from tests.helpers.reading_runs import story as story


def report(run, folder, attempt=None):
    write_report(open_history(run, attempt), folder / "report.html")
    return folder / "report.html"


def test_spikes_lead_to_their_rank_and_samples(story, tmp_path):
    page = Page(report(story.path, tmp_path, attempt=0).read_text())
    for step, rank, worst in (17, 0, 1), (31, 1, 2):
        indices = story.first[2 * step + rank]["indices"]
        assert f"#step-{step}" in page.links
        assert f"step-{step}" in page.ids
        assert f"worst of 4: index {indices[worst]} {KEYS[indices[worst]]}" in page.text
        assert all(KEYS[index] in page.text for index in indices)
    assert "31 to 33 2 1 5 nan" in page.text
    assert all(link.startswith("#") for link in page.links)


@needs_browser
def test_a_browser_draws_the_spikes_the_rollback_and_the_coverage(story, tmp_path):
    picture = tmp_path / "page.png"
    page = browse(report(story.path, tmp_path), f"--screenshot={picture}", "--window-size=1100,2600")
    assert page.tags.count("svg") == 3
    assert "0 0 to 33 20 to 33 2 4 1" in page.text
    assert "1 13 to 20 57 0 0 1 40 0 yes" in page.text
    assert "Worst samples by loss" in page.text
    pixels = np.round(image.imread(picture)[..., :3] * 255)
    blue, amber = (np.all(pixels == color, axis=-1).sum() for color in ([0x25, 0x63, 0xA8], [0xE0, 0x9A, 0x1B]))
    assert blue > amber > 5000


@needs_browser
def test_keys_and_names_stay_text(tmp_path):
    name, run = "<img src=x> $\\frac$ {{ 7 * 7 }}", tmp_path / "<b>run"
    log_series(run, [torch.tensor([1.0, torch.nan])] * 4, name, HOSTILE_KEYS)
    page = browse(report(run, tmp_path))
    assert not {"script", "img", "b"} & set(page.tags)
    for text in name, HOSTILE_KEYS[-1], "<b>run: ledger report":
        assert text in page.text


def test_a_long_run_with_many_spikes_makes_a_small_page_that_keeps_the_extremes(tmp_path):
    values = np.random.default_rng(0).normal(1, 0.05, 6000)
    values[20::40] = np.linspace(5, 1e308, 150)
    log_series(tmp_path / "run", values.tolist())
    file = report(tmp_path / "run", tmp_path)
    assert file.stat().st_size < 300_000
    page = Page(file.read_text())
    assert "the worst 100 of 150" in page.text
    assert "one value per batch there, none per sample" in page.text
    assert ("step-5980" in page.ids, "step-20" in page.ids) == (True, False)
    drawn = curve(open_history(tmp_path / "run"), "loss")
    assert drawn.low.tolist() == values.reshape(1000, 6).min(axis=1).tolist()


def test_the_mark_of_a_value_that_is_not_finite_does_not_stretch_the_axis(run):
    log_series(run, [0.02, 0.021, math.nan, 0.022])
    history = open_history(run)
    chart = loss_chart(curve(history, "loss"), ledger.open(run).spikes().to_pylist(), history.steps)
    assert chart.count('"#step-2"') == 1
    assert "0.0210" in Page(chart).text


def test_a_run_that_logged_nothing(tmp_path):
    train(tmp_path / "run")
    page = Page(report(tmp_path / "run", tmp_path).read_text())
    assert "Nothing was logged" in page.text
    assert page.tags.count("svg") == 2


def test_without_the_extra_the_error_names_it(story, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ledger.LedgerError, match=r"needs matplotlib.*`report` extra"):
        report(story.path, tmp_path)


def test_cards_put_each_value_that_is_not_finite_first_as_the_rankings_do(run):
    with ledger.record(DataLoader(range(4), 4), run) as loader:
        for _ in loader:
            loader.log(loss=torch.tensor([1.0, -math.inf, 5.0, math.nan]))
    cards, _ = step_cards(open_history(run), 0, None, 4)
    assert [card.index for card in cards] == [1, 3, 2, 0]
    assert ledger.open(run).worst(top=2)["index"].to_pylist() == [1, 3]


def test_the_curve_marks_the_resume_of_its_own_history(story, tmp_path):
    assert {"resumes", "checkpoints"} <= set(Page(report(story.path, tmp_path).read_text()).ids)
    assert not {"resumes", "checkpoints"} & set(Page(report(story.path, tmp_path, attempt=0).read_text()).ids)


TEXTS = [{"text": f"text number {at};" + " and so on" * 5 * (at % 2), "label": 1} for at in range(40)]


def test_a_text_stands_once_and_its_other_cards_lead_to_it(run, tmp_path, command):
    with ledger.record(DataLoader(TEXTS, 4), run) as loader:
        for _ in range(4):
            for _ in loader:
                loader.log(loss=[50.0 if index == 37 else 1.0 for index in loader.current.indices])
    command("report", run, tmp_path / "report.html", "--data", f"{__name__}:TEXTS")
    page = Page((tmp_path / "report.html").read_text())
    assert [page.text.count(f"text number {at};") for at in range(36, 40)] == [1] * 4
    assert page.links.count("#sample-0") == 4
    assert {link[1:] for link in page.links} <= set(page.ids)


def only_read(rank):
    list(DataLoader(range(40), 2))


def test_the_clock_of_a_watched_job_is_not_taken_for_its_loss(watch, run, tmp_path):
    watch(run, 1, only_read)
    assert "Nothing was logged." in Page(report(run, tmp_path).read_text()).text
