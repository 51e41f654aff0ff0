from xyzflow.pipeline.job import Job
from xyzflow.pipeline.tracking.links import UI_URL, run_url
from xyzflow.pipeline.tracking.naming import NAME, name_artifact, run_name


def named(job, stage, settings, *inputs):
    artifact = job.workdir.artifact(stage, settings)
    artifact.update()
    name_artifact(job, artifact, inputs, None)
    return artifact


def test_a_name_has_the_overrides_that_bear_on_the_stage(tmp_path):
    job = Job.open("smoke", str(tmp_path), ["seed=1", "distill.lr=1", "distill.lr=2e-3", "compute.device=cpu"])
    assert run_name("prepare", job) == "prepare smoke"
    assert run_name("distill", job) == "distill lr=2e-3, seed=1 (smoke)"
    assert run_name("pipeline", job, typed="my try") == "pipeline my try: distill.lr=2e-3, seed=1"
    assert run_name("distill", job, {"a": "1", "b": "2", "c": "3"}) == "distill a=1, b=2, c=3 +2 (smoke)"


def test_an_edited_file_shows_in_the_names_of_its_stage_and_of_later_ones(tmp_path):
    names = []
    for rate, digest in (0.001, "a"), (0.002, "a"), (0.001, "b"):
        (tmp_path / "mine.yaml").write_text(f"preset: smoke\ndistill: {{lr: {rate}}}")
        job = Job.open(str(tmp_path / "mine.yaml"), str(tmp_path))
        student = named(job, "distill", {"distill.lr": rate, "teacher": digest * 64})
        names.append([it.info[NAME] for it in (student, named(job, "evaluate", {"model": student.key}, student))])
    assert names[:2] == [
        ["distill mine", "evaluate mine"],
        ["distill lr=0.002 (mine)", "evaluate distill.lr=0.002 (mine)"],
    ]
    assert names[2][0] == f"distill mine {student.key[:6]}"


def test_names_and_links_hold_no_credentials(tmp_path, monkeypatch):
    job = Job.open("smoke", str(tmp_path), ["data.source=https://ada:hunter2@h/a.tar?s=signed"])
    assert run_name("prepare", job) == "prepare data.source=https://h/a.tar?s=*** (smoke)"
    artifact = named(job, "prepare", {})
    assert run_url(artifact) is None
    artifact.update(mlflow_run="abc", mlflow_experiment="7")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://ada:hunter2@lab/ml(flow)/?token=signed")
    assert run_url(artifact) == "https://lab/ml%28flow%29/#/experiments/7/runs/abc?workflowType=machine_learning"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://ada:hunter2@db/mlflow")
    assert run_url(artifact) is None
    monkeypatch.setenv(UI_URL, "http://127.0.0.1:5001")
    assert run_url(artifact).startswith("http://127.0.0.1:5001/#/experiments/7/")
