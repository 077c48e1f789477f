"""No secret is stored, sent or shown, and text of unknown origin can't steer a terminal. All secrets are made up."""

import json
import logging
import random
import re
import string
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import torch
import yaml
from jobs import Net, Points, Probe, assert_same, cli, config, make, rows, state_of, write_config
from processes import engine, python

from engine import ConfigError, EngineError, EpochBasedTrainer, Hook, redaction
from engine.config.loading import load_config
from engine.config.secrets import storable
from engine.hooks import CodeSnapshotHook
from engine.redaction import hide, hide_in_source

KEYS = [
    *("token", "hf_token", "use_auth_token", "access_token", "slack_token", "api_key", "apiKey", "X-Api-Key"),
    *("password", "db_password", "secret", "client_secret", "aws_secret_access_key", "Authorization", "credentials"),
    *("PGPASSWORD", "db_pass", "MYSQL_PWD"),
]
PLANTED = {key: f"planted-{number}-under-a-key" for number, key in enumerate(KEYS)}
URL = "https://ann:planted-in%2Fa-url@data.invalid/set?sig=planted-in-a-query"
VARIABLES = {"DATA_PASSWORD": "planted/in a variable", "SOME_SERVICE_TOKEN": "planted-in-the-environment"}
NOISE = "\x1b[2J\r\nINFO forged\x07"


@pytest.fixture(autouse=True)
def _own_secrets(monkeypatch, tmp_path):
    """What a test has noted is forgotten after it."""
    monkeypatch.setattr(redaction, "_known", {})
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


class Private(Net):
    def __init__(self, **secrets):
        super().__init__()
        assert not [value for value in secrets.values() if "planted" not in value]


class Remote(Points):
    """One sample fails with `text`, and with all the secrets, also without anything that marks them as such."""

    def __init__(self, url=URL, login="", text=""):
        super().__init__()
        self.told = f"{url} refused {login} {' '.join([*PLANTED.values(), *VARIABLES.values()])} {text}"

    def __getitem__(self, index):
        if index == 7:
            raise OSError(f"{self.told} planted-in/a-url")
        return super().__getitem__(index)


class Telling(Hook):
    """Logs the secrets in every way that there is, and with `fails` ends the run by an error that quotes them."""

    def __init__(self, token, fails=False):
        self.token, self.fails = token, fails

    def after_train_iter(self, trainer):
        told = f"{self.token} {URL} {' '.join(PLANTED.values())}"
        if trainer.iter == 3:
            trainer.logger.info("Read %s", told)
            trainer.log_text(f"about {self.token}", told)
        if self.fails and trainer.iter == 12:
            raise RuntimeError(told) from KeyError(self.token)

    def after_val(self, trainer):
        trainer.log_text("later", self.token)


def planted_job(*hooks, **train):
    loader = {"batch_size_per_gpu": 4, "max_bad_samples": 1}
    telling = {"type": "test_secrets.Telling", "token": "planted-for-a-hook"}
    job = config("run", **{"max_epochs": 2, "dataloader": loader, "hooks": [telling, *hooks], **train})
    job["model"] = {"type": "test_secrets.Private", **PLANTED}
    job["dataset"]["train"] = {"type": "test_secrets.Remote", "url": URL, "login": "ftp://u:${env:DATA_PASSWORD}@h/a"}
    return job


def leaks(*folders):
    """The files that have a planted secret, with the members of archives unpacked."""
    contents = {str(path): path.read_bytes() for each in folders for path in Path(each).rglob("*") if path.is_file()}
    for name in [name for name in contents if name.endswith(".tar.gz")]:
        with tarfile.open(name) as archive:
            contents |= {f"{name}/{member.name}": archive.extractfile(member).read() for member in archive}
    return {name: found for name, content in contents.items() if (found := re.findall(rb"planted.{0,20}", content))}


@pytest.mark.long
def test_secrets_reach_no_file_no_mirror_no_dashboard_and_no_terminal(tmp_path):
    tags = {"token": "planted-in-a-tag"}
    dashboards = ["TensorboardHook", {"type": "MLflowHook", "tags": tags}, {"type": "WandbHook", "mode": "offline"}]
    mirror = {"url": "copy", "storage_options": {"key": "planted-key-id", "odd": "planted-in-an-option"}}
    Path("project").mkdir()
    job = planted_job(*dashboards, {"type": "CodeSnapshotHook", "root": "project"}, checkpoint={"mirror": mirror})
    job["train"]["dataloader"]["workers_per_gpu"] = 1
    Path("project/job.yaml").write_text(yaml.safe_dump(job))
    local = {"WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_X_DISABLE_STATS": "true"}
    local |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    command = ["train", "project/job.yaml", "--resume", "--set", "model.passphrase=planted-in-a-flag"]

    failed = engine(*command, "--set", "train.hooks[0].fails=true", **local)
    assert failed.returncode == 1
    assert "RuntimeError: *** https://***@data.invalid/set?***" in failed.stderr
    assert "KeyError: '***'" in failed.stderr and "The last checkpoint is" in failed.stderr
    assert "wandb: WARNING" not in failed.stderr
    resumed = engine(*command, "--set", "train.hooks=[]")
    assert resumed.returncode == 0
    assert "planted" not in failed.stdout + failed.stderr + resumed.stdout + resumed.stderr
    written = ["copy/code.tar.gz", "copy/incidents.jsonl", "copy/epoch_2_trainer_state.pth", "run/tensorboard/*"]
    for pattern in [*written, "run/mlflow.db", "run/mlruns/**/*.txt", "run/wandb/**/*.wandb", "run/wandb/**/*.html"]:
        assert list(Path().glob(pattern)), pattern
    assert leaks("run", "copy", "home") == {}


def test_the_files_of_a_run_have_no_secret_and_the_job_has_them_all(caplog):
    trainer = EpochBasedTrainer(cfg=planted_job(checkpoint={"mirror": {"url": "copy"}}), device="cpu")
    trainer.train()
    assert trainer.cfg.model.token == PLANTED["token"]
    assert trainer.stored_cfg["model"]["token"] == "***"
    assert "Replaced the sample 7 in iteration" in caplog.text and "planted" not in caplog.text
    assert leaks("run", "copy") == {}


@pytest.mark.parametrize("place", ["building", "training"])
def test_a_scripts_uncaught_error_is_shown_without_secrets(place):
    job = planted_job(dataloader={"batch_size_per_gpu": 4, "workers_per_gpu": 1})
    call = "raise ValueError(job['model']['token'])" if place == "building" else "trainer.train()"
    code = "import json, engine\njob = json.load(open('job.json'))\ntrainer = engine.EpochBasedTrainer(cfg=job)\n"
    write_config("job.json", job)
    done = python("-c", code + call)
    assert done.returncode == 1
    assert re.search(r"Traceback.*Error: .*\*\*\*", done.stderr, re.DOTALL)
    assert "planted" not in done.stderr


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"train.max_epochs": "${env:ANYTHING}"}, "'${env:ANYTHING}'"),
        ({"train.optimizer.lr": "${env:ANYTHING}"}, "'${env:ANYTHING}'"),
        ({"train.hooks": [{"type": "EarlyStopHook", "patience": "${env:ANYTHING}"}]}, "'${env:ANYTHING}'"),
        ({"train.checkpoint.mirror": "ftp://u:${env:ANYTHING}@h"}, "'ftp://***@h'"),
        ({"train.max_epochs": {"password": "planted"}}, "{'password': '***'}"),
    ],
)
def test_an_error_about_a_values_type_names_its_variable_and_not_the_value(options, shown, monkeypatch):
    monkeypatch.setenv("ANYTHING", "planted")
    with pytest.raises(ConfigError, match=re.escape(f"found {shown}.")):
        make("run", options=options)


@pytest.mark.parametrize(
    "own",
    [
        {"pad_token": "<|endoftext|>", "mask_token": "***", "eos_token": "end", "token": "<mask>", "cls_token": True},
        {"metric_key": "validation_set/MulticlassAccuracyTop5", "key": "input_ids", "max_tokens": 5, "tokens": "a.bin"},
        {"separator": "***", "prompt": "Next token: the word", "tokenizer": "gpt2", "author": "Ann", "hf_token": None},
        {"norm_pw": "bn", "cls_token": "learned_per_patch", "files": "s3://bucket/shard-????.tar"},
    ],
)
def test_values_that_only_sound_like_secrets_are_stored_and_load_again(own):
    stored = load_config(mapping={"own": own}).stored
    assert load_config(mapping=stored).cfg == {"own": own}


def test_a_secret_is_hidden_under_any_key_that_repeats_it_and_storing_again_changes_nothing():
    own = {"password": 12345678, "token": "planted-token", "flags": "--login planted-token", "api_key": "${env:HOME}"}
    own |= {"secrets": {"hub": "planted-2"}, "auth": ["ann", "planted-3"], "wandb_key": "0f1e2d3c4b5a69780f1e2d3c"}
    own |= {"hub": "hf_" + "planted" * 5, "url": "ftp://u:${env:DATA_PASSWORD}@h", "secret": "planted_4${env:HOME}"}
    stored = load_config(mapping={"own": own}).stored
    assert not re.search("planted|12345678|0f1e", str(stored))
    assert (stored["own"]["api_key"], stored["own"]["url"]) == (own["api_key"], own["url"])
    assert storable(stored, {}) == stored
    with pytest.raises(ConfigError) as refusal:
        load_config(mapping=stored)
    asked = {key.partition("[")[0] for key in re.findall(r"--set '?own\.(\S+)=", str(refusal.value))}
    assert asked == {"password", "token", "flags", "secrets.hub", "auth", "wandb_key", "hub", "secret"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no login: host=db password=hunter22 port=5", "no login: host=db password=*** port=5"),
        ("{'Authorization': 'Bearer a.b.c', 'Accept': 'text/html'}", "{'Authorization': '***', 'Accept': 'text/html'}"),
        ("Authorization: Bearer abc123def", "Authorization: Bearer ***"),
        ("psql --password hunter22 --port 5 --api-key 'a b c d e'", "psql --password *** --port 5 --api-key '***'"),
        ("Command '['psql', '--password', 'hunter22']' failed", "Command '['psql', '--password', '***']' failed"),
        ("Server=db;Uid=ann;Pwd=hunter22;", "Server=db;Uid=ann;Pwd=***;"),
        ("PWD=/home/ann2 --pad-token end42 --password --verbose1 pass: forward", None),
        ("lr/token=2.95e-05 blocks.0.conv_pw: Conv2d", None),
        ("model.token: expected a valid integer", None),
        ("Unexpected token: banana, pad_token='<pad>', load(token=self.token)", None),
    ],
)
def test_a_secret_that_no_config_has_is_found_by_its_place(text, shown):
    assert hide(text) == (shown or text)


def test_short_words_for_a_password_name_a_secret_unless_they_mean_something_else():
    secret = {"pwd": "planted", "pass": "planted-1", "db_pw": "planted"}
    other = {"PWD": "/home/ann", "pass": "forward"}
    stored = load_config(mapping={"own": secret, "other": other}).stored
    assert "planted" not in str(stored)
    assert stored["other"] == other


@pytest.mark.parametrize(
    ("letters", "length"),
    [("0123456789abcdef", 32), ("0123456789abcdef", 40), (string.ascii_letters + string.digits, 25)],
)
def test_a_random_value_under_any_key_is_a_secret(letters, length):
    dice = random.Random(0)
    assert all(redaction.is_secret("wandb_key", "".join(dice.choices(letters, k=length))) for _ in range(1000))


@pytest.mark.parametrize(
    "own",
    [
        {"dsn": "host=db user=me password=Planted!Rain"},
        {"odbc": "DRIVER=x;UID=me;PWD=plantedrain", "jdbc": "jdbc:sqlserver://h;user=a;password=plantedhorse"},
        {"shards": "pipe:curl -H 'Authorization: token planted6c5b4a3' https://h/x.tar"},
        {"shards": "pipe:curl -u me:planted4dor https://h/x.tar"},
        {"headers": [["Authorization", "Bearer planted22xx33ww44"]]},
        dict.fromkeys(("authtoken", "accesstoken", "secretkey", "api_key_2", "password2"), "planted"),
    ],
)
def test_credentials_inside_a_text_or_under_a_run_together_key_are_not_stored(own):
    assert "lanted" not in str(load_config(mapping={"own": own}).stored)


def test_a_flags_value_in_a_list_is_a_secret_by_the_flags_name():
    stored = load_config(mapping={"own": {"command": ["psql", "--password", "planted", "--port", "5432"]}}).stored
    assert stored["own"]["command"] == ["psql", "--password", "***hidden***", "--port", "5432"]
    assert storable(stored, {}) == stored
    assert hide("planted was refused") == "*** was refused"


def test_a_short_secret_is_hidden_where_it_cannot_be_another_word():
    load_config(mapping={"own": {"password": "x9!z", "db": {"password": "abc"}, "pin": {"password": 1234}}})
    assert hide("x9!z, 'abc' and '1234' at iteration 1234 of abc") == "***, '***' and '***' at iteration 1234 of abc"


def test_a_secret_that_is_a_plain_word_does_not_spoil_other_words():
    load_config(mapping={"own": {"password": "postgres", "secret": "test", "token": "tokens"}})
    assert hide("postgresql refused postgres: test/loss, 5 tokens") == "postgresql refused ***: test/loss, 5 tokens"
    code = "import postgres\npostgres.login('postgres')"
    assert hide_in_source(code, has_bare_values=False) == "import postgres\npostgres.login('***')"


def test_a_snapshot_hides_the_secrets_of_any_source_file_and_keeps_the_rest():
    code = "token = tokens[0]\nload(token=token, pad_token='<pad>')\nkey = os.environ['API_KEY']\nurl = f'http://h/?q={q}'\n"
    files = {
        "same.py": code,
        "train.py": "API_KEY = 'planted-1'\nos.environ['HF_TOKEN'] = \"planted-2\"\nget('http://h/a?token=planted-3&b=1')",
        "job.sh": "export WANDB_API_KEY=planted4\nexport HF_TOKEN=$HF_TOKEN\n",
        "unused.yaml": "a: {storage_options: {key: plantedkey, odd: planted-5}}\npassword: pw\nb: 1\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    Path("wide.yaml").write_text("token: planted-6\n", encoding="utf-16")
    make("run", CodeSnapshotHook(), max_iters=1).train()
    with tarfile.open("run/code.tar.gz") as archive:
        found = {member.name.removeprefix("code/"): archive.extractfile(member).read() for member in archive}
    assert found["same.py"].decode() == code
    assert found["train.py"].decode() == re.sub(r"planted-\d", "***", files["train.py"])
    assert found["job.sh"].decode() == files["job.sh"].replace("planted4", "***")
    hidden = {"a": {"storage_options": {"key": "***", "odd": "***"}}, "password": "***", "b": 1}
    assert yaml.safe_load(found["unused.yaml"]) == hidden
    assert yaml.safe_load(found["wide.yaml"]) == {"token": "***"}


def test_a_resume_takes_a_secret_out_of_the_earlier_snapshots():
    Path("train.py").write_text("login('planted-long-ago')")
    make("run", CodeSnapshotHook(), max_iters=1).train()
    assert leaks("run")
    Path("train.py").write_text("login(cfg.token)")
    make("run", CodeSnapshotHook(), max_iters=2, resume=True, options={"token": "planted-long-ago"}).train()
    assert leaks("run") == {}


def test_the_stored_config_says_what_to_supply_and_then_resumes_and_replays(caplog):
    secret = {"model": {"type": "test_secrets.Private", "token": "planted-token"}}
    (unbroken := make("unbroken", options=secret)).train()
    make("run", Probe(15, "stop"), options=secret).train()
    for command in (["train", "--resume"], ["replay", "--iter", 12], ["check-resume"]):
        with pytest.raises(ConfigError, match=r"model\.token: this secret was hidden .* --set model\.token=VALUE"):
            cli(command[0], "run/config.yaml", *command[1:])
    assert "bit for bit" in cli("replay", "run/config.yaml", "--iter", 10, "--set", "model.token=planted-token")
    resumed = EpochBasedTrainer(cfg_file="run/config.yaml", cfg_options={"model.token": "planted-anew"}, device="cpu")
    resumed.train(resume=True)
    assert_same(state_of(resumed), state_of(unbroken))
    assert "model.token" not in caplog.text


def test_hidden_logins_of_the_mirror_and_of_mlflow_are_asked_for_only_by_what_uses_them():
    mirror = {"url": "memory://secrets/run", "storage_options": {"secret": "planted-option"}}
    make("run", max_epochs=1, checkpoint={"mirror": mirror}).train()
    hooks = ["--set", "train.hooks=[{type: MLflowHook, tracking_uri: 'http://***@127.0.0.1:9'}]"]
    assert "bit for bit" in cli("replay", "run/config.yaml", "--iter", 10, *hooks)
    assert "accuracy" in cli("evaluate", "run/config.yaml", "--checkpoint", "run/latest", *hooks)
    with pytest.raises(EngineError, match=r"--set train\.checkpoint\.mirror\.storage_options\.secret=VALUE"):
        cli("train", "run/config.yaml", "--resume")
    with pytest.raises(ConfigError, match="tracking_uri was hidden"):
        cli("train", "run/config.yaml", "--resume", "--set", "train.checkpoint.mirror=null", *hooks)


def test_a_checkpoint_that_has_a_secret_in_its_config_resumes_without_showing_it(caplog, monkeypatch):
    with monkeypatch.context() as patch:  # As earlier releases stored it.
        patch.setattr("engine.config.loading.storable", lambda content, _: content)
        make("run", max_epochs=1, options={"token": "planted-old"}).train()
    monkeypatch.setattr(redaction, "_known", {})
    assert "planted-old" in str(torch.load("run/epoch_1_trainer_state.pth"))
    make("run", max_epochs=2, resume=True, options={"token": "planted-new"}).train()
    assert "planted" not in caplog.text and "token:" not in caplog.text


class Logging(Hook):
    """Logs 1, 2, ... under its names."""

    def __init__(self, *names):
        self.names = names

    def after_train_iter(self, trainer):
        for value, name in enumerate(self.names, 1):
            trainer.log_buffer.add(name, value)


def assert_is_tame(text):
    assert not re.search(r"[\x00-\x08\x0b-\x1f]|^INFO forged", text, re.MULTILINE)
    assert len(text) < 30_000


@pytest.mark.filterwarnings("ignore:constrained_layout not applied")
def test_control_codes_in_a_name_or_an_error_are_escaped_and_long_ones_are_cut(caplog):
    long = "x" * 200_000
    names = Logging(f"a{NOISE}", f"{long}1", f"{long}2")
    data = {"dataset.train": {"type": "test_secrets.Remote"}, "train.dataloader.max_bad_samples": 1}
    arguments = {"train_dataset": Remote(text=NOISE + long)}
    make("run", names, max_epochs=1, options=data, arguments=arguments).train()
    messages = "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.INFO)
    for text in (messages, *(Path("run", name).read_text() for name in ("train.log", "incidents.jsonl"))):
        assert_is_tame(text)
        assert r"x1b[2J" in text
    row = rows("run")[0]
    assert row[f"a{NOISE}"] == 1
    assert [value for name, value in row.items() if name.startswith("xxx") and len(name) <= 200] == [2, 3]
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"mode": "val", "iter": 10, long: 1.0, f"b{NOISE}": 2.0}) + "\n")
    assert_is_tame(cli("compare", "run"))
    cli("plot", "run", "--out", "run.svg", "--key", f"a{NOISE}", "--key", long)
    svg = Path("run.svg").read_text()
    assert "\x1b" not in svg and "x" * 1000 not in svg


def test_an_error_that_ends_the_run_is_escaped_and_cut_in_the_log():
    with pytest.raises(OSError, match="forged"):
        make("run", arguments={"train_dataset": Remote(text="\x1b[2J forged" + "x\n" * 100_000)}).train()
    assert_is_tame(Path("run/train.log").read_text())


def test_a_text_metric_and_a_reason_to_stop_leave_no_secret_in_the_trainer_state():
    class Sample(Hook):
        def after_val(self, trainer):
            trainer.metric_values["source"] = URL
            trainer.request_stop(f"{URL} is gone", by=self, all_ranks=True)

    make("run", Sample(), max_epochs=1).train()
    assert b"planted" not in Path("run/epoch_1_trainer_state.pth").read_bytes()
