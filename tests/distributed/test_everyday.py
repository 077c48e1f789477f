"""The everyday features on two ranks, against one process. `rank_everyday.py` has what the ranks run."""

import json

import launching
import pytest
import rank_everyday
import torch
from jobs import TESTS, assert_same, manifest
from scenarios import Played, launch

from engine.checkpoint.tools.export import export

pytestmark = pytest.mark.long

WITH_CLOSURES = ["lbfgs", "sam"]
FEATURES = [
    (parallel, name)
    for parallel in ("ddp", "fsdp")
    for name in rank_everyday.FEATURES
    if parallel == "ddp" or name not in WITH_CLOSURES
]
WATCHED = [(parallel, name) for parallel in ("ddp", "fsdp") for name in ("updates", "schedule_free")]
SCENARIOS = [*(":".join(("feature", *each)) for each in FEATURES), *(":".join(("watched", *each)) for each in WATCHED)]
SCENARIOS += ["refused:fsdp:lbfgs", "pretrained:whole", "pretrained:adapter"]
SCENARIOS += ["trials:ddp", "trials:fsdp"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    def fill(folder):
        from hugging_face_jobs import causal

        causal().save_pretrained(folder / "base")
        launch("rank_everyday.py", folder, 2, SCENARIOS, "log")

    return Played(launching.once(tmp_path_factory, "everyday", fill))


@pytest.mark.parametrize(("parallel", "name"), FEATURES)
def test_two_ranks_resume_exactly_and_agree_with_one_process(played, tmp_path, parallel, name):
    (alone := rank_everyday.with_feature(tmp_path, "ddp", 16, name)).train()
    tolerance = 5e-4 if name == "muon" else 2e-5  # Muon computes in bfloat16.
    for resumed, unbroken in played(2, f"feature:{parallel}:{name}"):
        assert_same(resumed, unbroken)
        torch.testing.assert_close(unbroken, dict(alone.model.state_dict()), atol=tolerance, rtol=0)
    assert_same(*(unbroken for _, unbroken in played(2, f"feature:{parallel}:{name}")))


def test_a_closure_is_refused_under_fsdp(played):
    assert all("under FSDP. Use DDP" in message for message in played(2, "refused:fsdp:lbfgs"))


@pytest.mark.parametrize(("parallel", "name"), WATCHED)
def test_samples_of_the_scored_weights_and_a_profile_change_nothing(played, parallel, name):
    assert_same(played(2, scenario := f"watched:{parallel}:{name}")[0], played(2, f"feature:{parallel}:{name}")[0][1])
    folder = played.folder(2, scenario)
    log = (folder / "train.log").read_text()
    assert (log.count("loss of rank 0 at iter"), log.count("loss of rank 1")) == (4, 0)
    assert sorted(file.name for file in folder.glob("profile/*")) == [
        f"iters_2-3_rank{rank}.pt.trace.json" for rank in (0, 1)
    ]


def test_the_speed_counts_the_samples_of_all_ranks(played):
    first = json.loads((played.folder(2, "feature:ddp:joint") / "a/metrics.jsonl").read_text().splitlines()[0])
    assert first["time"]["samples_per_second"] * first["iter_time"] == pytest.approx(16)


@pytest.mark.parametrize("kind", ["whole", "adapter"])
def test_a_sharded_checkpoint_is_exported_for_from_pretrained(played, kind):
    from hugging_face_jobs import logits_of
    from transformers import AutoModelForCausalLM

    [expected, _], folder = played(2, f"pretrained:{kind}"), played.folder(2, f"pretrained:{kind}")
    assert manifest(folder / "update_3")["shards"] == 2
    export([str(folder)], "out/")
    torch.testing.assert_close(logits_of(AutoModelForCausalLM.from_pretrained("out")), expected)


def test_sharded_ranks_go_on_from_the_hugging_face_trainer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "checkpoint/foreign")
    from test_hugging_face import causal, train_theirs

    expected = train_theirs(causal("mixtral"), tmp_path / "theirs").state_dict()
    launch("rank_everyday.py", tmp_path, 2, ["from_their_trainer"], "log")
    torch.testing.assert_close(Played(tmp_path)(2, "from_their_trainer")[0], dict(expected), atol=5e-6, rtol=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_dry_run_and_an_overfit_report_once_and_leave_nothing(played, parallel):
    (found, outcome, left), other = played(2, f"trials:{parallel}")
    assert (found["parameters"], found["iterations"], found["resumed"], left) == (83, 20, 1, [])
    assert ("20 iterations on 2 batches" in outcome, other) == (True, (None, None, []))
