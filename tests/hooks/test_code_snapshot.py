import json
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from jobs import Probe, make

from engine import ConfigError
from engine.hooks import CodeSnapshotHook

SOURCE = ["train.py", "configs/a.yaml", "configs/b.json", "pkg/data/loader.py", "pkg/tokenizer.py", "requirements.txt"]
OTHERS = [
    *(".env", ".env.local", "prod.env", "id_rsa", "server.pem", "configs/credentials.json", "configs/secrets.yaml"),
    *("api_keys.py", ".aws/config.yaml", "data/train.csv", "data/labels.yaml", "corpus.txt", "labels.json", "old.pth"),
    *("env/pyvenv.cfg", "env/lib/module.py", "other/metrics.jsonl", "other/config.yaml", "pkg/__pycache__/a.py"),
]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for name in SOURCE + OTHERS:
        write(name, f"# {name}\n")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def unpack(path="run/code.tar.gz"):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


def snapshot(**arguments):
    make("run", CodeSnapshotHook(**arguments), max_iters=1).train()
    return unpack()


def code_in(files):
    return {name.removeprefix("code/") for name in files if name.startswith("code/")}


@pytest.mark.parametrize("has_git", [True, False])
def test_outside_git_it_holds_the_source_and_versions_but_no_data_runs_or_secrets(has_git, monkeypatch):
    if not has_git:
        monkeypatch.setenv("PATH", "")
    files = snapshot()
    assert code_in(files) == set(SOURCE)
    assert files["code/train.py"] == "# train.py\n"
    environment = json.loads(files["environment.json"])
    assert environment["git"] is None
    assert environment["packages"]["torch"].split("+")[0] == torch.__version__.split("+")[0]


def test_in_git_it_holds_the_whole_repository_and_the_commit_but_nothing_ignored(monkeypatch):
    write(".gitignore", "local/\n")
    write("local/scratch.py", "")
    write("pkg/tokens.py", "")
    git("init", "-q")
    git("add", "-f", "train.py", ".env", "configs/secrets.yaml", "pkg/tokens.py")
    git("commit", "-qm", "First")
    write("train.py", "# edited\n")
    monkeypatch.chdir("pkg")
    files = snapshot()
    assert code_in(files) == {*SOURCE, "pkg/tokens.py"}
    assert files["code/train.py"] == "# edited\n"
    state = json.loads(files["environment.json"])["git"]
    assert (state["commit"], state["dirty"]) == (git("rev-parse", "HEAD"), True)


def test_keys_passwords_links_and_huge_files_stay_out_whatever_their_names(caplog):
    write("deploy.yaml", "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n")
    write("configs/a.yaml", "uri: postgresql://ann:s3cr3t@db/x\n")
    write("table.py", "0" * 2**21)
    Path("settings.py").symlink_to(".env")
    files = snapshot()
    assert code_in(files) == set(SOURCE)
    assert files["code/configs/a.yaml"] == "uri: postgresql://ann:***@db/x\n"
    assert "leaves out deploy.yaml, settings.py, table.py" in caplog.text


def test_patterns_add_and_remove_files_but_add_no_secret():
    files = snapshot(include=["corpus.txt", "data/*.csv", "*.pem", ".env"], exclude=["pkg/"])
    assert code_in(files) == {name for name in SOURCE if not name.startswith("pkg/")} | {"corpus.txt", "data/train.csv"}


def test_a_custom_import_from_outside_the_root_is_included():
    make("run", CodeSnapshotHook(root="configs"), max_iters=1, options={"custom_imports": ["pkg/tokenizer.py"]}).train()
    assert unpack().keys() == {"code/a.yaml", "imported/pkg/tokenizer.py", "environment.json"}


def test_a_resume_with_changed_code_keeps_each_earlier_snapshot_and_fresh_starts_anew(caplog):
    for epochs, text in enumerate(["first", "second", "second", "third"], 1):
        write("train.py", text)
        make("run", CodeSnapshotHook(), probe := Probe(), max_epochs=epochs, resume=True).train()
        assert probe.started_at == 10 * (epochs - 1)
    history = {"earlier/1/code/train.py": "first", "earlier/2/code/train.py": "second", "code/train.py": "third"}
    assert {name: text for name, text in unpack().items() if name.endswith("train.py")} == history
    assert caplog.text.count("Changed since the run last started: code/train.py.") == 2
    make("run", CodeSnapshotHook(), max_epochs=1).train(fresh=True)
    assert not [name for name in unpack() if name.startswith("earlier/")]
    assert history.items() <= unpack("run/superseded/1/code.tar.gz").items()


def test_a_damaged_archive_is_kept_and_does_not_stop_a_resume():
    snapshot()
    Path("run/code.tar.gz").write_bytes(damaged := Path("run/code.tar.gz").read_bytes()[:300])
    make("run", CodeSnapshotHook(), max_iters=2, resume=True).train()
    assert code_in(unpack()) == set(SOURCE)
    assert [path.read_bytes() for path in Path("run").glob("code.damaged-*")] == [damaged]


def test_a_root_that_does_not_exist_is_refused():
    with pytest.raises(ConfigError, match=r"there is no folder .*nowhere"):
        snapshot(root="nowhere")


def test_source_with_a_word_like_token_in_its_path_is_named_in_the_log_and_can_be_included(caplog):
    for name in ("pkg/token_tagging.py", "configs/token_tagging.yaml"):
        write(name, "")
    files = snapshot(include=["./configs/token_tagging.yaml", "*.py"], exclude=["./configs/secrets.yaml"])
    assert code_in(files) == {*SOURCE, "configs/token_tagging.yaml"}
    assert "its path: api_keys.py, configs/credentials.json, pkg/token_tagging.py." in caplog.text


def test_tracked_code_deep_in_a_data_folder_is_source():
    write("data/text/loader.py", "")
    git("init")
    git("add", "data")
    assert code_in(snapshot()) == {*SOURCE, "data/text/loader.py"}
