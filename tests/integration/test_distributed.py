"""Ranks that `torchrun` starts, over gloo on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest
from support import LOOPBACK_INTERFACE, ROOT

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun(count, script, *args):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        *LOOPBACK,
        ROOT / script,
        *args,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(4, "tests/integration/each_rank.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


def test_every_scenario_gives_eagers_answers_from_compiled_code(ranks):
    for outcomes in ranks:
        assert len(outcomes) == 8
        for name, outcome in outcomes.items():
            assert outcome["kernels"] > 0 and outcome["compiled_runs"] > 0 and outcome["fallbacks"] == 0, name


def test_collectives_are_ordered_effects_of_one_graph(ranks):
    collectives, dtensor = (ranks[1][name]["graphs"][0] for name in ("collectives", "dtensor"))
    assert collectives.count("_c10d_functional::") == 3 and "token2 -> token3" in collectives
    assert "_c10d_functional::" in dtensor and "token0 -> token1" in dtensor


def test_a_collective_overlaps_with_the_work_before_its_first_use(ranks):
    operators = ranks[1]["collectives"]["operators"]
    places = [
        operators.index(it) for it in ("_c10d_functional::all_reduce", "aten::sort", "_c10d_functional::wait_tensor")
    ]
    assert places == sorted(places) and "aten::clone" not in operators[places[1] :]


def test_the_logs_show_how_the_backward_is_divided(ranks):
    [division], overlap = ranks[1]["ddp_model"]["division"], ranks[1]["ddp_model"]["overlap"]
    assert "part 1:" in division and "[1].down.weight" in division.splitlines()[1]
    assert overlap[0].startswith("part 1 of") and "with 0 left" not in overlap[0]


def test_the_example_starts_an_all_reduce_before_its_backward_ends(ascii_path):
    output = torchrun(2, "examples/distributed.py", "--trace", ascii_path / "step.json")
    events = json.loads((ascii_path / "step.json").read_text())["traceEvents"]

    def starts(name):
        return [event["ts"] for event in events if event.get("name") == name]

    assert min(starts("c10d::allreduce_")) < max(starts("CompiledBackward"))
    first, last = output.splitlines()[0].removeprefix("loss ").split(" -> ")
    assert float(last) < float(first)
