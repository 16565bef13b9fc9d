"""Actors that die, hang or raise, on a real cluster. Whatever finishes has the bytes of an undisturbed run."""

import asyncio
import errno
import random
import signal
import time
from dataclasses import replace

import pytest
import torch
from faults import after_call, raising, signalled

from rayquant import RayquantError, status
from rayquant.actors.failures import ActorLost
from rayquant.actors.placement import Launcher
from rayquant.actors.pool import Pool
from rayquant.actors.supervisor import Supervisor
from rayquant.events import LayerDone, TaskDone
from rayquant.kernels.fast_path import FastPath
from rayquant.storage import Folder

STATISTICS = "rayquant.methods.statistics.Statistics.of"
SWEEP = "rayquant.kernels.solver.columns.ColumnSolver.sweep"
WRITE = "rayquant.tasks.parts.write_file"

pytestmark = pytest.mark.slow


def layers_done(job):
    return [event.layer for event in job.events if isinstance(event, LayerDone)]


def test_an_actor_killed_while_it_accumulates_or_solves_costs_one_task(job, faults):
    faults.at("observing self_attn.o_proj", 0, inside=after_call(STATISTICS, signalled(), calls=[2]))
    faults.at("solving experts 2-3", 1, inside=after_call(SWEEP, signalled()))
    job.finishes_unchanged(workers=3)
    assert [faults.calls[f"solving experts {group}", 1] for group in ("0-1", "2-3", "4-5", "6-7")] == [1, 2, 1, 1]
    assert job.notices.count("Lost actor") == 2
    assert "Going back" not in job.notices


def test_activations_outlive_the_actor_that_made_them(job, faults):
    import ray

    faults.at("advancing", 0, after=lambda pool, actor: ray.kill(actor.remote))
    job.finishes_unchanged(workers=1)
    done = [(event.stage.name, event.actor) for event in job.events if isinstance(event, TaskDone)]
    assert {actor for _, actor in done} == {0, 1}
    assert {actor for name, actor in done if name == "embedding"} == {0}
    assert "Going back" not in job.notices


def test_the_driver_is_told_once_of_a_kernel_that_failed_its_check(job, faults):
    def fail_a_check(*_):
        FastPath(torch.abs, torch.neg, lambda draws: [(draws.normal(4),)])._checked(torch.device("cpu"), ())

    faults.at("solving experts", 0, inside=after_call(SWEEP, fail_a_check), times=2)
    job.finishes_unchanged(workers=1)
    assert job.notices.count("The fast path of abs failed its check") == 1


def test_a_file_that_was_never_reported_is_removed(job, faults):
    faults.at("writing weights", 0, inside=after_call(WRITE, signalled()))
    out = job.run(workers=2, stop_after_layer=0)
    assert len(list((out / ".rayquant-work" / "layer-0000").glob("experts-*"))) == 4
    job.finishes_unchanged()


def test_a_frozen_actor_is_replaced(job, faults):
    faults.at("solving experts", 0, inside=after_call(SWEEP, signalled(signal.SIGSTOP)))
    job.finishes_unchanged(workers=2, actor_timeout=5)
    assert "did not answer for 5 s" in job.notices


def test_a_task_that_hangs_in_a_live_actor_is_redone(job, faults):
    faults.at("routing", 0, inside=lambda run: lambda *_: time.sleep(600))
    job.finishes_unchanged(workers=2, task_timeout=10)
    assert "ran for over 10 s" in job.notices


def test_a_task_that_always_kills_its_actor_is_given_up(job, faults):
    faults.at("solving experts 4-5", 1, inside=after_call(SWEEP, signalled()), times=3)
    with pytest.raises(
        RayquantError, match=r"While solving experts 4-5 in layer 1: the actor was lost 3 times, .* died"
    ):
        job.run(workers=2)
    job.finishes_unchanged()
    assert layers_done(job) == [1]


def test_actors_are_asked_for_until_one_survives_its_start(job, faults, monkeypatch):
    import ray

    admit, doomed = Supervisor._start, []

    async def admit_unless_doomed(supervisor, actor):
        if actor.number > 0 and len(doomed) < 3:
            doomed.append(actor)
            raise ActorLost("its node ran out of host memory")
        await admit(supervisor, actor)

    monkeypatch.setattr(Supervisor, "_start", admit_unless_doomed)
    monkeypatch.setattr("rayquant.actors.supervisor._LONGEST_PAUSE_SECONDS", 0.1)
    faults.at("advancing", 0, after=lambda pool, actor: ray.kill(actor.remote))
    job.finishes_unchanged(workers=1)
    assert len(doomed) == 3
    assert job.notices.count("An actor failed to start because its node ran out of host memory") == 1


def test_a_job_that_gets_no_actor_names_why_they_failed(job, monkeypatch):
    async def never_start(supervisor, actor):
        raise ActorLost("its node ran out of host memory")

    monkeypatch.setattr(Supervisor, "_start", never_start)
    with pytest.raises(RayquantError, match="failed to start, the last because its node ran out of host memory"):
        job.run(wait_for_nodes=1)


def test_a_gpu_that_fails_costs_one_task(job, faults):
    faults.at("solving experts", 1, inside=after_call(SWEEP, raising(RuntimeError("CUDA error: unspecified failure"))))
    job.finishes_unchanged(workers=2)
    assert "its GPU failed (CUDA error: unspecified failure)" in job.notices


def test_an_actor_that_cannot_start_is_not_tried_again(cold_job, monkeypatch):
    import ray

    started, start = [], Launcher.start

    def start_badly(launcher, role):
        launcher.threads = -1
        started.append(start(launcher, role))
        return started[-1]

    monkeypatch.setattr(Launcher, "start", start_badly)
    with pytest.raises(RayquantError, match=r"could not start \(RuntimeError: set_num_threads expects a positive"):
        cold_job.run(workers=1)
    (actor,) = started
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(actor.pulse.remote(), timeout=30)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("a bug in the solver"), "ValueError: a bug in the solver"),
        (torch.OutOfMemoryError("CUDA out of memory"), "the device ran out of memory; lower --memory-budget"),
    ],
)
def test_an_error_in_one_group_stops_the_others_and_keeps_earlier_layers(job, faults, error, message):
    faults.at("solving experts", 1, inside=after_call(SWEEP, raising(error), calls=range(1, 99)))
    with pytest.raises(RayquantError, match=rf"While solving experts \d-\d in layer 1: {message}\."):
        job.run(workers=1)
    assert sum(count for (name, layer), count in faults.calls.items() if "solving experts" in name and layer == 1) == 1
    found = status(job.out)
    assert (found.state, found.committed_layers) == ("failed", 1)
    assert message in found.message
    job.finishes_unchanged()
    assert layers_done(job) == [1]


def test_a_device_that_runs_out_of_memory_once_goes_on_with_less_cached(job, faults):
    faults.at("solving experts", 1, inside=after_call(SWEEP, raising(torch.OutOfMemoryError("CUDA out of memory"))))
    job.finishes_unchanged(workers=1)
    assert "ran out of memory, so it now keeps less" in job.notices


def test_a_full_disk_is_named_and_leaves_no_manifest(job, faults):
    def on_a_full_disk(run):
        def write_to_full_device(stream):
            with open("/dev/full", "wb", buffering=0) as device:  # noqa: PTH123
                device.write(b"x")

        return lambda context: context.assignment.work.create("layer-0001/part", write_to_full_device)

    faults.at("solving experts", 1, inside=on_a_full_disk)
    with pytest.raises(RayquantError, match=f"the disk that holds {job.out}/.rayquant-work is full"):
        job.run()
    left = {file.name for file in (job.out / ".rayquant-work" / "layer-0001").iterdir()}
    assert not any(name.startswith(("manifest", "part")) for name in left)
    job.finishes_unchanged()


def test_results_that_come_late_out_of_order_or_twice_change_nothing(job, monkeypatch):
    call, delays = Pool._call, random.Random(0)

    async def unruly(pool, task, slot, actor):
        if delays.random() < 0.5:
            await call(pool, task, slot, actor)
        result = await call(pool, task, slot, actor)
        await asyncio.sleep(delays.random() / 20)
        return result

    monkeypatch.setattr(Pool, "_call", unruly)
    job.finishes_unchanged(workers=3)
    assert {record.kept_tokens for record in job.summary.report.records if record.expert is None} == {
        job.summary.tokens
    }


def test_storage_that_fails_briefly_is_tried_again(job, faults):
    hiccup = raising(OSError(errno.EIO, "the storage timed out"))
    faults.at("writing weights", 0, inside=after_call("secrets.token_hex", hiccup, [2, 3]))
    job.finishes_unchanged()


def test_storage_that_keeps_failing_stops_the_job_resumably(job, faults):
    outage = raising(OSError(errno.EIO, "the storage timed out"))
    faults.at("writing weights", 1, inside=after_call("secrets.token_hex", outage, range(2, 99)))
    with pytest.raises(RayquantError, match=r"in layer 1: OSError: .* the storage timed out"):
        job.run()
    job.finishes_unchanged()
    assert layers_done(job) == [1]


def test_a_node_that_does_not_share_the_storage_is_named(job, monkeypatch, tmp_path):
    assign, elsewhere = Pool.assign, Folder.at(tmp_path / "same-name-on-another-disk")
    elsewhere.write("rayquant.json", b"{}")
    monkeypatch.setattr(Pool, "assign", lambda pool, assignment: assign(pool, replace(assignment, work=elsewhere)))
    with pytest.raises(RayquantError, match=r"on node .+ \(\w{8}\): it cannot see .*, which all nodes must share"):
        job.run()


def test_nan_in_the_activations_is_named(job, faults):
    def poisoned(run):
        def forward(context):
            outputs = run(context)
            context.outputs[0].make()[0].state[0, 0] = torch.nan
            return outputs

        return forward

    faults.at("advancing", 0, inside=poisoned)
    with pytest.raises(RayquantError, match=r"in layer 1: .* NaN or infinite"):
        job.run()
    assert not (job.out / "config.json").exists()
    job.finishes_unchanged()


def test_writing_to_received_activations_leaves_the_stored_ones_alone(job, faults):
    def scribbling(run):
        def observe(context):
            shard = context.call.task.original.inputs.shards[0]
            before = context.store.get(shard)[0].state.clone()
            context.store.get(shard)[0].state.zero_()
            assert torch.equal(context.store.get(shard)[0].state, before)
            return run(context)

        return observe

    faults.at("observing the source", 1, inside=scribbling)
    job.finishes_unchanged()
