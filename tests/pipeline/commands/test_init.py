from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import xyzflow
from xyzflow.cli import app
from xyzflow.pipeline.commands import init as initialising
from xyzflow.pipeline.commands.budget import parse_duration
from xyzflow.pipeline.commands.estimates import estimates
from xyzflow.pipeline.commands.init import init
from xyzflow.pipeline.commands.timing import TRAINED, Timings
from xyzflow.pipeline.config.parsing import presets
from xyzflow.pipeline.errors import USER_ERRORS
from xyzflow.pipeline.families import recipe
from xyzflow.pipeline.families.call_options import CallOptions
from xyzflow.pipeline.families.defaults import family_of, load_config
from xyzflow.pipeline.job import Job
from xyzflow.pipeline.runner import check

from ...models import small_models as small
from ...models.teacher_kinds import KINDS
from ..small_runs import text_teacher

STAGES = ("prepare", "generate", *TRAINED)
TIMINGS = Timings(dict.fromkeys(STAGES, 0.005), features=0.05)
OFFLINE = ["evaluate.features=classifier", "adversarial.loss=frechet"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def known_speed(monkeypatch):
    """A machine on which a step's time follows the network's size."""
    monkeypatch.setattr(initialising, "probe", lambda job: TIMINGS)
    monkeypatch.setattr(recipe, "_step_seconds", lambda size, grid, _: size.width**2 * size.depth * grid.side**2 / 2e7)


def photos(folder, side, grey=False, count=12):
    random = np.random.default_rng(0)
    for number in range(count):
        pixels = random.integers(0, 256, (side, side + 9, 1 if grey else 3), np.uint8)
        (path := folder / ("cats: #1" if number % 2 else "dogs") / f"{number}.png").parent.mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray(np.broadcast_to(pixels, (side, side + 9, 3))).save(path)
    return folder.name


def planned(file):
    check(job := Job.open(str(file), "runs"))
    return job.config, sum(estimate.seconds for estimate in estimates(job, TIMINGS).values())


def test_a_longer_budget_buys_more_and_each_is_filled(tmp_path, known_speed):
    data, configs = photos(tmp_path / "my #1 photos", 100), []
    for budget in "4m", "1h":
        assert "in 2 classes (cats: #1, dogs)" in init(tmp_path / f"{budget}.yaml", None, data, budget, OFFLINE)
        config, seconds = planned(tmp_path / f"{budget}.yaml")
        assert 0.8 < seconds / parse_duration(budget) <= 0.9
        assert (config.data.source, config.data.channels) == (str(tmp_path / data), 3)
        configs.append(config)
    short, long = configs
    assert short.data.size < long.data.size == 32 and short.teacher.size.width < long.teacher.size.width
    assert short.generate.count < long.generate.count and long.distill.decay_steps == long.distill.steps
    lines = (tmp_path / "1h.yaml").read_text().splitlines()
    assert all("#" in line for line in lines if ": " in line) and "preset" not in "".join(lines)


def test_small_grey_images_stay_so_and_what_the_user_sets_stays(tmp_path, known_speed):
    init(tmp_path / "a.yaml", None, photos(tmp_path / "grey", 8, grey=True), "1h", [*OFFLINE, "teacher.steps=77"])
    config, seconds = planned(tmp_path / "a.yaml")
    assert (config.data.size, config.data.channels, config.teacher.steps) == (8, 1, 77) and seconds <= 3600
    assert config.teacher.decay_steps == 77
    init(tmp_path / "b.yaml", None, "grey", "1h", [*OFFLINE, "data.size=20"])
    assert planned(tmp_path / "b.yaml")[0].data.size == 20


@pytest.mark.parametrize("kind", ["patch-wise", "plug-in", "UNet with classes"])
def test_every_kind_of_teacher_gets_a_student_that_suits_it(tmp_path, known_speed, kind):
    teacher = "teacher"
    if kind == "patch-wise":
        small.model(student=False).save(tmp_path / teacher)
    elif kind == "plug-in":
        teacher = f"{__file__.partition('/tests/')[0]}/examples/toy_teacher.py:build"
    else:
        KINDS["v, Euler, null class"]().save(tmp_path / teacher)
    init(tmp_path / "a.yaml", teacher, None, "20m", OFFLINE)
    config, seconds = planned(tmp_path / "a.yaml")
    assert seconds <= 1200 and config.adversarial.steps == 0 and config.distill.steps > 0
    assert (config.student.network == "teacher", config.student.size is not None) == ("UNet" in kind, kind == "plug-in")
    assert config.generate.guidance == ((1.5,) if kind == "patch-wise" else (1,))


@pytest.mark.parametrize(("calls", "budget", "loss"), [(1, "20m", "dmd"), (1, "50s", None), (4, "20m", None)])
def test_few_calls_get_distribution_matching_and_one_pass_if_the_budget_allows_it(known_speed, calls, budget, loss):
    teacher = KINDS["flow DiT"]().save(Path("teacher"))
    xyzflow.init("a.yaml", teacher=teacher, budget=budget, calls=calls, guidance=2, overrides=OFFLINE[:1])
    config, seconds = planned("a.yaml")
    assert seconds <= parse_duration(budget)
    assert (config.adversarial.loss if config.adversarial.steps else None) == loss
    assert config.student.keep_guidance == (loss is None)


def test_the_papers_student_gets_distribution_matching_at_one_step_a_patch(tmp_path, known_speed):
    small.model(student=False).save(tmp_path / "teacher")
    init(tmp_path / "a.yaml", "teacher", None, "20m", [OFFLINE[0], "student.schedule=1,1,1,1"])
    adversarial = planned(tmp_path / "a.yaml")[0].adversarial
    assert (adversarial.loss, adversarial.muon_lr) == ("dmd", 2e-3) and adversarial.steps >= 100


def test_it_times_the_real_stages_and_its_config_runs(tmp_path, untracked, monkeypatch):
    monkeypatch.setattr("xyzflow.pipeline.reporting.progress.TIMED_SECONDS", 0)
    teacher = KINDS["flow DiT"]().save(tmp_path / "teacher")
    few = [
        "generate={count: 16, steps: 6}",
        "distill.steps=2",
        "evaluate={samples: 8, models: [undistilled, regression]}",
    ]
    init(tmp_path / "a.yaml", teacher, None, "5m", [*OFFLINE, *few])
    metrics = xyzflow.run("a.yaml", "runs").metrics
    assert metrics["regression"]["teacher_error"] < metrics["undistilled"]["teacher_error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, None, "30m"), "Give --teacher"),
        ((None, "photos", "30"), "with its unit"),
        ((None, "photos", "10s"), r"smallest run takes about .* Try --budget \d+m"),
        ((None, "fotos", "30m"), "fotos"),
    ],
)
def test_a_mistake_writes_no_file(tmp_path, known_speed, arguments, message):
    photos(tmp_path / "photos", 8)
    with pytest.raises(USER_ERRORS, match=message):
        init(tmp_path / "a.yaml", *arguments, OFFLINE)
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


def command(*words):
    settings = [word for override in OFFLINE for word in ("--set", override)]
    return CliRunner().invoke(app, ["init", *map(str, words), *settings], catch_exceptions=False).stdout


def test_python_and_the_command_write_how_the_user_calls_the_model(tmp_path, known_speed, capsys):
    text_teacher(tmp_path)
    sources, negative = {"teacher": tmp_path / "teacher", "prompts": "prompts.txt"}, "no: 'blur', #1"
    call = {"calls": 3, "guidance": 2.5, "negative_prompt": negative, "size": "24x16"}
    overrides = {"evaluate": {"features": "classifier"}, "adversarial.loss": "frechet"}
    file = xyzflow.init("a.yaml", **sources, **call, overrides=overrides)
    job = Job.open(str(file), "runs")
    assert (job.config.student.schedule, job.config.generate.guidance) == ((3,), (2.5,))
    assert job.family.space.image_shape == (3, 16, 24) and job.config.teacher.options["negative_prompt"] == negative

    printed, written = capsys.readouterr().out, file.read_text()
    file.unlink()
    words = [word for name, value in (sources | call).items() for word in (f"--{name.replace('_', '-')}", value)]
    assert command("a.yaml", *words).splitlines()[-1] == printed.splitlines()[-1]
    assert file.read_text() == written


def test_lists_begin_with_the_default(tmp_path):
    family = family_of(load_config("{}", text_teacher(tmp_path)))
    expected = {
        "student.schedule": [4],
        "student.more_schedules": [[2], [6]],
        "generate.guidance": [5, 3, 8],
        "teacher.options.height": (1024, 768),
        "teacher.options.width": (1024, 1344),
    }
    assert CallOptions("4,2,6", "5, 3, 8", None, "1024,1344x768").settings(family) == expected
    assert CallOptions([4, 2, 4, 6], np.array([5, 3, 8]), None, "1024x1024, 1344×768").settings(family) == expected


@pytest.mark.parametrize(
    ("source", "refused", "message", "accepted"),
    [
        ("photos", {"calls": 4}, "student.schedule=5,4,3,2", {"overrides": "student.schedule=5,4,3,2"}),
        ("photos", {"guidance": "1,2,2,3"}, "one --guidance", {"overrides": "generate.guidance=1,2,2,3"}),
        ("photos/dogs", {"guidance": 2}, "cannot be guided", {"guidance": 1}),
        ("photos", {"negative_prompt": "blurry"}, "text-to-image", {}),
        ("photos", {"size": "12x8"}, "squares of one size", {"size": 12}),
        ("photos", {"size": (12, 8)}, "WIDTHxHEIGHT", {"size": "12x12"}),
        ("unet", {"size": 64}, "only images of 8x8", {"size": 8}),
        ("unet", {"guidance": 2}, "null_class", {"guidance": 2, "overrides": "teacher.options.null_class=0"}),
        ("unet", {"calls": 2.5}, "--calls must be a whole number", {"calls": 22}),
    ],
)
def test_an_option_that_cannot_hold_is_refused(tmp_path, known_speed, source, refused, message, accepted):
    if source == "unet":
        sources = {"teacher": KINDS["v, Euler, null class"]().save(tmp_path / source)}
    else:
        photos(tmp_path / "photos", 8)
        sources = {"data": source}
    with pytest.raises(USER_ERRORS, match=message):
        xyzflow.init("a.yaml", **sources, **refused, overrides=OFFLINE)
    more = [accepted.pop("overrides")] if "overrides" in accepted else []
    config, _ = planned(xyzflow.init("a.yaml", **sources, **accepted, overrides=[*OFFLINE, *more]))
    assert config.data.size == 12 or source == "unet" or "size" not in accepted


def test_a_work_directory_is_written_as_the_folders_that_it_means(trained, known_speed):
    config, _ = planned(xyzflow.init("a.yaml", teacher=trained, overrides=[*OFFLINE, f"student.init_from={trained}"]))
    folders = [str(*trained.glob(f"{stage}/*")) for stage in ("teacher", "adversarial")]
    assert [config.teacher.source, config.student.init_from] == folders
    assert all(folder in Path("a.yaml").read_text() for folder in folders)


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "a.yaml").write_text("mine")
    with pytest.raises(USER_ERRORS, match="already exists"):
        init(tmp_path / "a.yaml", None, "digits", "30m")
    assert (tmp_path / "a.yaml").read_text() == "mine"


def test_budgets_are_read_as_people_write_them():
    assert [parse_duration(it) for it in ("90s", "30m", "1h30m", "1.5 Hours", "2 days", "5 min")] == [
        *(90, 1800, 5400, 5400, 172_800, 300)
    ]


@pytest.mark.parametrize("preset", [name for name in presets() if name not in ("cifar10", "imagenet-dit")])
def test_a_printed_config_reads_back_as_the_same(tmp_path, preset):
    changes = ['data.class_names=["no", "1e3", "a\\nb: #c", "null", "é\\u0085"]', "data.label_column='True'"]
    words = ["config", preset, "--set", changes[0], "--set", changes[1]]
    (tmp_path / "a.yaml").write_text(CliRunner().invoke(app, words, catch_exceptions=False).stdout, encoding="utf-8")
    assert load_config("a.yaml").model_dump() == load_config(preset, changes).model_dump()


def test_a_printed_config_serves_a_teacher_that_cannot_be_guided(tmp_path):
    teacher = KINDS["v, Euler, null class"]().save(tmp_path / "teacher")
    words = ["config", "{}", "--set", f"teacher.source={teacher}", "--set", "evaluate.features=classifier"]
    (tmp_path / "a.yaml").write_text(CliRunner().invoke(app, words, catch_exceptions=False).stdout, encoding="utf-8")
    check(job := Job.open("a.yaml", "runs"))
    assert job.config.student.schedule == (4,)
