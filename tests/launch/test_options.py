"""The launcher's flags, and torchrun's variables in their place."""

import pytest
import torch
from jobs import cli

from engine.errors import ConfigError
from engine.launch.launcher import check_gpus, one_per_gpu
from engine.launch.options import read_options

KUBEFLOW = {"PET_NPROC_PER_NODE": "8", "PET_NNODES": "2", "PET_NODE_RANK": "1"}
KUBEFLOW |= {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"}


def test_the_variables_of_a_static_job_name_the_endpoint_and_its_host():
    options = read_options({}, KUBEFLOW)
    assert (options.nproc, options.min_nodes, options.max_nodes) == (8, 2, 2)
    assert (options.endpoint, options.node_rank, options.is_host) == (("job-node-0-0.job", 29500), 1, False)


def test_a_flag_goes_before_its_variable():
    variables = KUBEFLOW | {"PET_MAX_RESTARTS": "9", "PET_RDZV_ID": "job", "PET_RDZV_CONF": "timeout=900"}
    options = read_options({"nproc": "auto", "nnodes": "1:4", "endpoint": "[::1]", "grace": "1.5"}, variables)
    assert (options.nproc, options.is_elastic, options.endpoint, options.grace) == (None, True, ("::1", 29400), 1.5)
    assert (options.max_restarts, options.job_id, options.times["join_timeout"]) == (9, "job", 900)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ({"nproc": "0"}, {}, "--nproc: expected a number of ranks"),
        ({}, {"PET_NPROC_PER_NODE": "many"}, "PET_NPROC_PER_NODE: expected"),
        ({"nnodes": "4:2"}, {}, "--nnodes: expected a number of nodes, or MIN:MAX"),
        ({"nnodes": "2"}, {}, "Add --endpoint HOST:PORT"),
        ({"nnodes": "2", "endpoint": "a:99999"}, {}, "--endpoint: expected HOST:PORT"),
        ({"max_restarts": "-1"}, {}, "--max-restarts: expected a whole number"),
        ({"grace": "nan"}, {}, "--grace: expected a number of seconds"),
        ({}, {"PET_RDZV_BACKEND": "etcd"}, "c10d alone"),
        ({}, {"PET_RDZV_CONF": "join_timout=5"}, "join_timeout"),
    ],
)
def test_a_wrong_value_is_refused_by_its_name(flags, variables, message):
    with pytest.raises(ConfigError, match=message):
        read_options(flags, variables)


def test_auto_is_one_rank_for_each_gpu_and_more_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert one_per_gpu(None) == 2
    check_gpus(3, "cpu")
    with pytest.raises(ConfigError, match="3 ranks need a GPU each, and torch sees 2"):
        check_gpus(3, None)


def test_a_missing_script_and_a_launch_inside_another_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match=r"There is no file nothing\.py"):
        cli("launch", "nothing.py")
    with pytest.raises(ConfigError, match="There is no module 'nothing'"):
        cli("launch", "-m", "nothing")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ConfigError, match="a rank already"):
        cli("launch", "-m", "json")
