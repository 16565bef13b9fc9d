"""Which rows a job is scored on, and what happens when the score is bad or there is none."""

import asyncio
import json
import shutil
from random import Random

import in_process
import pytest
import tiny
import torch
from calibration_data import as_first_release, saved, tokenizer
from outputs import float_model

from rayquant import RayquantError
from rayquant.calibration.rows import Sampling, Vocabulary
from rayquant.pipeline.planning.job_rows import read_job_rows
from rayquant.pipeline.state.work_directory import WorkDirectory
from rayquant.settings import Settings
from rayquant.tasks.local import LocalExecutor


def documents(count, length=40, seed=0):
    random = Random(seed)
    return [[random.randrange(3, 90) for _ in range(length)] for _ in range(count)]


def job_rows(calibration, eval_text=None, calibrates=True, **sampling):
    settings = Settings(calibration=calibration, eval_text=eval_text)
    return read_job_rows(settings, Vocabulary(100, 4096, tokenizer), Sampling(**sampling), calibrates)


def checks_of(rows):
    return [row.tolist() for row in rows.checks]


def test_sixteen_spare_rows_are_held_out():
    data = documents(30, length=200)
    rows = job_rows(data, samples=4)
    assert checks_of(rows) == [row[:128] for row in data[4:20]]
    assert rows.give_a_score and not rows.are_public and not rows.cautions


@pytest.mark.parametrize("spare", [0, 7])
def test_too_few_spare_rows_give_no_score_and_take_nothing_from_calibration(spare):
    rows = job_rows(documents(20 + spare), samples=20)
    assert (len(rows.calibration), len(rows.checks)) == (20, 8)
    assert not rows.give_a_score
    assert f"the data has {spare}" in rows.cautions[0]


@pytest.mark.parametrize("length", [6, 40])
def test_copies_of_calibration_rows_and_of_each_other_are_not_held_out(length):
    used, new = documents(10, length), documents(8, length, seed=1)
    assert checks_of(job_rows([*used, *used, *new, *new], samples=10)) == new


def test_near_copies_are_not_held_out():
    used, new = documents(10, length=100), documents(8, seed=1)
    shifted = [row[3:] for row in used]
    edited = [[*row[:50], 91, *row[51:]] for row in used]
    quoting = [own + row[:40] for own, row in zip(documents(10, length=80, seed=2), used, strict=True)]
    assert checks_of(job_rows([*used, *shifted, *edited, *quoting, *new], samples=10)) == new


@pytest.mark.parametrize("pack", [False, True])
def test_the_rest_of_a_calibrated_document_is_not_held_out(pack):
    data = documents(9, length=1000)
    assert checks_of(job_rows(data, samples=3, seq_len=50, pack=pack)) == [row[:50] for row in data[1:]]
    assert not job_rows(data[:2], samples=3, seq_len=50, pack=pack).give_a_score


def test_a_shared_system_prompt_neither_fills_the_rows_nor_rules_them_out():
    own = documents(24, length=200)
    short, long = documents(1, length=30, seed=1)[0], documents(1, length=255, seed=1)[0]
    assert checks_of(job_rows([short + row for row in own], samples=8)) == [short + row[:98] for row in own[8:]]
    assert checks_of(job_rows([long + row for row in own], samples=8)) == [long[:1] + row[:127] for row in own[8:]]


def test_eval_text_is_scored_only_where_it_is_new(tmp_path):
    data = documents(40)
    rows = job_rows(data, eval_text=data, samples=20)
    assert checks_of(rows) == data[20:36]
    assert "20 repeat calibration text" in rows.cautions[0]
    as_text = saved(tmp_path / "a.txt", " ".join(str(token) for row in data for token in row))
    assert not job_rows(data, eval_text=as_text, samples=40).give_a_score


def test_one_long_document_is_enough_where_it_is_meant_for_scoring():
    for rows in (job_rows(documents(4), documents(1, 3000, seed=1)), job_rows(documents(1, 3000), calibrates=False)):
        assert rows.give_a_score
        assert len({tuple(row) for row in checks_of(rows)}) == 16


def test_a_few_rows_of_eval_text_give_a_score_that_is_called_rough():
    rows = job_rows(documents(4), documents(3, seed=1))
    assert (rows.give_a_score, len(rows.checks)) == (True, 3)
    assert "only 3 rows" in rows.cautions[0]
    assert not job_rows(documents(4), documents(1, seed=1)).give_a_score


def test_plain_text_holds_out_other_windows(tmp_path):
    text = saved(tmp_path / "a.txt", " ".join(map(str, documents(1, 4000)[0])))
    rows = job_rows(text, samples=10, seq_len=50)
    assert rows.give_a_score
    assert not {tuple(row) for row in rows.calibration} & {tuple(row) for row in rows.checks}


def test_neither_a_bad_spare_row_nor_endless_copies_stop_a_job():
    rows = job_rows([*documents(14), [100]], samples=4)
    assert rows.give_a_score
    assert "row 15, has the token id 100" in rows.cautions[0]
    assert not job_rows(iter(lambda: [3, 4, 5], None), samples=4).give_a_score


@pytest.fixture
def run(models, rows_file, tmp_path):
    def run(model=None, **settings):
        defaults = {"calibration": rows_file, "samples": 4, "group_size": 32, "method": "gptq"}
        return in_process.quantize(model or models("phi3", torch.float32), tmp_path / "out", **defaults | settings)

    return run


@pytest.mark.parametrize("samples", [4, 100], ids=["held out", "none spare"])
def test_a_ruined_model_stops_the_job_resumably(run, models, tmp_path, samples):
    sharp = shutil.copytree(models("phi3", torch.float32), tmp_path / "sharp")
    tiny.edit_tensors(sharp, lambda tensors: tensors["lm_head.weight"].mul_(200))
    for _ in range(2):
        with pytest.raises(RayquantError, match=r"KL from the source is [\d.]+, so the model would be broken"):
            run(sharp, bits=2, samples=samples)
        assert not (tmp_path / "out" / "config.json").exists()
    summary = run(sharp, bits=2, samples=samples, max_check_kl=1000).summary
    assert summary.finished
    assert (summary.report.scores is None) == (samples == 100)


def test_the_last_commit_has_the_log_probabilities_of_the_first_rows_in_their_order(run, tmp_path, monkeypatch):
    commits = []
    commit = WorkDirectory.commit
    monkeypatch.setattr(WorkDirectory, "commit", lambda *given: commits.append(given[-1]) or commit(*given))
    data = [row[: 20 + 5 * (number % 3)] for number, row in enumerate(tiny.random_rows()[:20])]
    run(calibration=data)
    model = float_model(tmp_path / "out")
    for row, found in zip(data[4:12], commits[-1].logprobs, strict=True):
        ids = torch.tensor([row])
        wanted = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert found == pytest.approx(wanted.flatten().tolist(), abs=1e-3)


def test_a_first_release_job_keeps_its_rows_and_still_notices_other_data(run, models, tmp_path):
    model = shutil.copytree(models("phi3", torch.float32), tmp_path / "chat")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %} w7{% endfor %}{% endfor %}"
    )

    def chats(first):
        call = {"from": "function_call", "value": json.dumps({"name": "w5 w6 w8", "arguments": {}})}
        return [{"conversations": [{"from": "human", "value": f"w{n} w9 "}, call]} for n in range(first, 40)]

    with as_first_release():
        begun = run(model, calibration=chats(3), stop_after_layer=0).summary
    with pytest.raises(RayquantError, match="the calibration data changed"):
        run(model, calibration=chats(4))
    resumed = run(model, calibration=chats(3)).summary
    assert (resumed.finished, resumed.tokens, resumed.report.scores) == (True, begun.tokens, None)
    shutil.rmtree(tmp_path / "out")
    assert run(model, calibration=chats(3)).summary.tokens == 4 * 3 != begun.tokens


@pytest.mark.parametrize(
    "size", [{"tokens": 10**10}, {"samples": 10**8}, {"calibration": [[3, 4]], "added_tokens": 10**9}]
)
def test_too_many_self_sampled_rows_are_refused(run, size):
    with pytest.raises(RayquantError, match="rows of its own, and the limit is 100,000"):
        run(**{"calibration": None, "samples": None} | size)


def test_layers_do_not_pile_up_behind_a_slow_commit(run, models, monkeypatch):
    begun_meanwhile = []
    layers = set()
    run_task = LocalExecutor.run

    async def slow_to_compare(executor, task, home=None):
        layers.add(task.stage.layer or 0)
        if (task.stage.name, task.stage.layer) == ("comparing with the source", 0):
            # Every other task ends at once, so all that does not wait for this one gets done.
            for _ in range(5000):
                await asyncio.sleep(0)
            begun_meanwhile.extend(layers)
        return await run_task(executor, task, home)

    monkeypatch.setattr(LocalExecutor, "run", slow_to_compare)
    monkeypatch.setattr(LocalExecutor, "count", lambda executor, role: 4)
    assert run(models("llama")).summary.finished
    assert max(begun_meanwhile) == 1
