"""A run's page, the page that compares runs, and the copies of the metrics in TensorBoard and Weights & Biases."""

import base64
import json
import sys
from html.parser import HTMLParser
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from blockdraft.cli import build_app
from blockdraft.errors import UserError
from blockdraft.report import write_comparison, write_report
from blockdraft.report.axes import Curve, new_axes, scale_to_usual_values
from blockdraft.report.trackers import Tracking, track
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

MARKUP = '</pre><script>alert("x")</script>{{ 1 + 1 }}'
ABSENT = "\N{EN DASH}"
REPLY = f"é{MARKUP}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.rounds, self._in_round = [], "", [], False
        self.rows, self._in_cell = [], False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._in_round = ("class", "round") in attributes
        self.rounds += [""] * self._in_round
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_round = False
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_round:
            self.rounds[-1] += data
        if self._in_cell:
            self.rows[-1][-1] += data

    @property
    def charts(self):
        return [attributes["alt"].removeprefix("Chart: ") for tag, attributes in self.elements if tag == "img"]

    def image(self, title):
        [source] = [each["src"] for _, each in self.elements if each.get("alt") == f"Chart: {title}"]
        return base64.b64decode(source.partition(",")[2]).decode()


def step_line(step):
    return {"step": step, "loss": 8 / step, "tokens": 100 * step, "seconds": step / 2, "busy": [0.5, 1.0]}


def evaluation_line(step):
    return {"step": step, "acceptance_length": 1 + step / 4, "acceptance_by_position": [0.5, 0.25]}


def write_run(run, lines, settings=None, **summary):
    run.mkdir(parents=True, exist_ok=True)
    workers = [{"role": role, "device": "cpu", "micro_batches": 3} for role in ("target", "drafter")]
    (run / "summary.json").write_text(json.dumps({"format_version": 1, "workers": workers} | summary))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (run / "config.yaml").write_text(yaml.safe_dump(settings or {}))


def test_a_finished_run_is_one_page_in_which_text_stays_text(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    reply = tokenizer.encode(REPLY).ids
    lines = [step_line(1), step_line(2) | {"loss": None, "skipped": True}, step_line(3), evaluation_line(3)]
    sample = {"prompt": tokenizer.encode("<b>why</b>").ids, "reply": reply, "rounds": [7, len(reply) - 8]}
    settings = {"target": str(tmp_path), "data": [MARKUP], "column": MARKUP}
    write_run(tmp_path, lines, settings, finished=True, acceptance_length=1.75, held_out=False, sample=sample)

    result = CliRunner().invoke(build_app(), ["report", str(tmp_path), "--json"])
    assert json.loads(result.stdout) == {"report": str(tmp_path / "report.html")}
    page = Page(tmp_path / "report.html")
    assert page.charts == ["Acceptance length", "Loss", "Busy time"]
    assert page.rounds == ["", "é</pre>", REPLY.removeprefix("é</pre>")]  # the first token is half of a character
    assert page.text.count(MARKUP) == 3
    assert all(text in page.text for text in ("<b>why</b>", "1.75", "No prompts were held out", "not finite: 1"))
    assert not {"script", "link"} & {tag for tag, _ in page.elements}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.elements)


def test_a_long_run_in_progress_shows_its_last_whole_lines(tmp_path):
    write_run(tmp_path, [evaluation_line(8), *map(step_line, range(1, 20_001))], finished=False, steps=0)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 20001, "lo')
    path = write_report(tmp_path)
    page = Page(path)
    assert all(text in page.text for text in ("Not finished", "20,000", "2,000,000", "3.00"))
    assert "Acceptance by position" in page.charts
    assert path.stat().st_size < 300_000


def test_a_run_with_no_step_and_no_tokenizer_has_a_page(tmp_path):
    sample = {"prompt": [1], "reply": [5, 6, 7], "rounds": [2]}
    write_run(tmp_path, [], {"target": str(tmp_path / "moved")}, sample=sample)
    page = Page(write_report(tmp_path))
    assert (page.charts, page.rounds) == ([], ["5 ", "6 7 "])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "nonsense\n", "is damaged"),
        ("metrics.jsonl", '{"loss": 1}\n', "not as `train` writes it"),
        ("summary.json", '{"format_version": 2}', "another version"),
        ("config.yaml", "[", "is damaged"),
    ],
)
def test_what_is_not_a_run_is_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match="train --out"):
        write_report(tmp_path)
    write_run(tmp_path, [])
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        write_report(tmp_path)


def test_lookup_is_a_headline_figure_and_the_captions_name_what_is_off_the_scale(tmp_path):
    lines = [{"step": step, "loss": 5 - step / 50, "gradient_norm": 2} for step in range(1, 101)]
    lines[0] |= {"loss": 100, "gradient_norm": 500}
    lines[1] |= {"gradient_norm": 80}
    write_run(tmp_path, lines, lookup_acceptance_length=1.234)
    page = Page(write_report(tmp_path))
    assert "1.23n-gram lookup" in page.text
    assert "1 point is above the scale: 100 at step 1." in page.text
    assert "2 points are above the scale, up to 500 at step 1." in page.text
    assert "<!-- 500 -->" not in page.image("Gradient norm")  # matplotlib's comment on a tick's label


@pytest.mark.parametrize("steps", [3, 30, 20_000])
def test_the_scale_fits_the_usual_values_of_every_curve_and_marks_the_rest(steps):
    random = np.random.default_rng(0)
    low, high = (np.column_stack([np.arange(1, steps + 1), size * random.uniform(1, 2, steps)]) for size in (1, 10))
    curves = [Curve(low, "red"), Curve(high, "blue")]
    assert not scale_to_usual_values(new_axes("step"), curves)

    low[0, 1], high[-1, 1] = 500, 1e30
    axes = new_axes("step")
    assert f"2 points are above the scale, up to 1e+30 at step {steps:,}." in scale_to_usual_values(axes, curves)
    assert high[:-1, 1].max() < axes.get_ylim()[1] < 25
    assert {line.get_color(): list(line.get_xdata()) for line in axes.lines} == {"red": [1], "blue": [steps]}


def test_a_comparison_has_each_runs_figures_and_curves_and_the_settings_that_differ(tmp_path):
    runs = [tmp_path / "a" / "run", tmp_path / "b" / "run", tmp_path / "_<b>$\\x$"]
    same, lines = {"target": "same", "layers": 5}, [step_line(1), step_line(2), evaluation_line(2)]
    figures = {"finished": True, "acceptance_length": 2.5, "steps": 2, "tokens": 3000, "seconds": 1.5}
    write_run(runs[0], lines, same | {"lr": 0.5, "out": "a", "role": []}, lookup_acceptance_length=1.25, **figures)
    write_run(runs[1], lines, same | {"lr": 0.25, "out": "b"}, lookup_acceptance_length=1.4, held_out=False)
    write_run(runs[2], [], same | {"lr": 0.5, "data": [MARKUP]})
    out = tmp_path / "pages" / "runs.html"

    result = CliRunner().invoke(build_app(["report"]), ["report", *map(str, runs), "--out", str(out), "--json"])
    assert json.loads(result.stdout) == {"report": str(out)}
    page = Page(out)
    assert page.rows[1:] == [
        ["a/run", "2.50", "1.25", ABSENT, "2", "3,000", "1.5 s", "2,000"],
        ["b/run (not finished)", "1.50", "1.40", ABSENT, "2", "200", "1.0 s", "200"],
        [f"{runs[2].name} (not finished)", *ABSENT * 3, "0", *ABSENT * 3],
        ["setting", "a/run", "b/run", runs[2].name],
        ["data", ABSENT, ABSENT, MARKUP],
        ["lr", "0.5", "0.25", "0.5"],
    ]
    assert page.charts == ["Acceptance length", "Acceptance by position", "Loss"]
    colors = list(dict.fromkeys(each["style"].split()[-1] for tag, each in page.elements if tag == "i"))
    assert [color in page.image("Loss") for color in colors] == [True, True, False]
    assert all(text in page.text for text in ("No prompts were held out in b/run", "N-gram lookup differs"))
    assert not {"script", "link"} & {tag for tag, _ in page.elements}
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.elements)
    assert list(tmp_path.rglob("*.html")) == [out]


def test_a_comparison_names_the_run_or_the_flag_that_is_wrong(tmp_path):
    good, bad, out = tmp_path / "good", tmp_path / "bad", tmp_path / "runs.html"
    write_run(good, [step_line(1)])
    with pytest.raises(UserError, match="bad has no metrics"):
        write_comparison([good, bad], out)
    for lines, summary in [([{"step": 1, "loss": "high"}], {}), ([], {"acceptance_length": "long"})]:
        write_run(bad, lines, **summary)
        with pytest.raises(UserError, match="bad is not as `train` writes it"):
            write_comparison([good, bad], out)
    with pytest.raises(UserError, match="1 to 24 runs apart, not 25"):
        write_comparison([tmp_path / str(number) for number in range(25)], out)
    assert "--out" in str(CliRunner().invoke(build_app(["report"]), ["report", str(good), str(bad)]).exception)
    assert not out.exists()


@pytest.mark.parametrize("write", [write_report, lambda run, out: write_comparison([run], out)])
def test_a_page_replaces_only_a_page(tmp_path, write):
    write_run(tmp_path, [], {"lr": 0.5})
    for out in (tmp_path, tmp_path / "config.yaml"):
        with pytest.raises(UserError, match="is not an HTML page"):
            write(tmp_path, out)
    assert write(tmp_path, tmp_path / "page") == write(tmp_path, tmp_path / "page") == tmp_path / "page"
    assert {path.name for path in tmp_path.iterdir()} == {"config.yaml", "metrics.jsonl", "summary.json", "page"}


def test_tensorboard_reads_each_step_of_a_resumed_run_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for lines in ([step_line(1), step_line(2), step_line(3)], [step_line(2), step_line(3), evaluation_line(3)]):
        with track(tmp_path, Tracking(tensorboard=True)) as log:
            for line in lines:
                log(line)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("train/loss")} == pytest.approx({1: 8, 2: 4, 3: 8 / 3})
    assert len(events.Scalars("busy/worker_1")) == 3
    assert [event.value for event in events.Scalars("position/02")] == [0.25]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """Offline, with no key, and writing nowhere else."""
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    import wandb

    yield wandb
    wandb.teardown()


@pytest.mark.long
def test_a_failed_login_stops_the_run_before_it_starts(tmp_path, wandb, monkeypatch):
    monkeypatch.setattr(wandb, "login", Mock(side_effect=wandb.errors.UsageError("No API key.")))
    with pytest.raises(UserError, match="wandb login"), track(tmp_path, Tracking(wandb="drafters")):
        pytest.fail("The run started")


@pytest.mark.long
def test_wandb_records_the_metrics_and_a_resumed_run_keeps_its_id(tmp_path, wandb):
    write_run(tmp_path, [], {"lr": 0.5})
    identities = set()
    for step in (2, 4):
        with track(tmp_path, Tracking(wandb="drafters")) as log:
            log(step_line(step))
            assert (wandb.run.project, wandb.run.config["lr"]) == ("drafters", 0.5)
            assert wandb.run.summary["train/loss"] == 8 / step
            identities.add(wandb.run.id)
    assert len(identities) == 1


def test_a_missing_extra_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        Tracking(wandb="drafters")
