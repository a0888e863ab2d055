"""`kvsieve bench sglang`, as far as it goes without SGLang or a GPU."""

import gzip
import json
import math
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import kvsieve
from bench.engine_runs import report_of, runs_of
from kvsieve.bench.harness.report import Report
from kvsieve.bench.sglang import judge, launcher, repeats, results, setups, timing
from kvsieve.bench.sglang.clients import Client
from kvsieve.bench.sglang.judge import Finding, Request, Tally

K = 32


def plan(*choices, only=None, settings=()):
    return setups.plan(choices, only, settings)


def test_words_narrow_down_sides_and_parts_and_stock_is_never_checked():
    assert [job.name for job in plan()] == [f"{name}.{side}" for name in setups.PUBLISHED for side in setups.SIDES]
    jobs = plan("v32-h16-fp8", "glm5-h64-bf16-mtp-http:check", "v4-h64-fp8:stock", only="time,kvsieve")
    assert {job.name: job.parts for job in jobs} == {
        "v32-h16-fp8.kvsieve": ["time"],
        "glm5-h64-bf16-mtp-http.kvsieve": ["check"],
        "v4-h64-fp8.stock": ["time", "repeat"],
    }


def test_a_setting_reaches_both_engines_of_the_setups_that_it_matches():
    settings = ["*-bf16*:dsa-decode-backend=flashmla_sparse", "cuda_graph_bs_decode=[1, 2]"]
    arguments = [job.engine_arguments() for job in plan("v32-h16-fp8", "v32-h16-bf16-mtp", settings=settings)]
    assert [own.get("dsa_decode_backend") for own in arguments] == [None, None, "flashmla_sparse", "flashmla_sparse"]
    assert [own["kv_cache_dtype"] for own in arguments[::2]] == ["fp8_e4m3", "bfloat16"]
    assert ["speculative_algorithm" in own for own in arguments[::2]] == [False, True]
    assert all(own["cuda_graph_bs_decode"] == [1, 2] for own in arguments)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["v32-h17-fp8"], "is no setup"),
        (["v4-h64-bf16"], "has an FP8 cache"),
        (["qwen-h16-bf16"], "qwen has 6, 12 or 24 heads"),
        (["minimax-h24-bf16"], "the others a power of two"),
        (["minimax-h64-fp8-mtp"], "no MTP layer"),
        (["glmflash-h64-fp8"], "bfloat16 only"),
        (["longcat-h64-fp8:check"], "not with longcat"),
        (["v32-h16-fp8:fast"], "unknown word 'fast'"),
        (["v32-h16-fp8", "v32-h16-fp8:time"], "named twice"),
        (["--only", "stock,check"], "nothing to run"),
        (["--set", "page_size"], "is not like"),
        (["--set", "port=1"], "chooses port itself"),
        (["--set", "glm5*:page_size=1"], "matches none"),
        (["--timeout", "0"], "not a whole number"),
        (["--timeline", "run.json"], "different files"),
        (["--timeline", "no/folder"], "cannot write"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(command, monkeypatch, tmp_path, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    done = command("bench", "sglang", *arguments, "--json", "run.json", "--logs", "logs")
    assert done.code == 2 and complaint in done.err and not list(tmp_path.iterdir())


def test_without_sglang_it_says_so(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    done = command("bench", "sglang")
    assert done.code == 2 and "SGLang is not installed" in done.err


@pytest.mark.parametrize(("gibibytes", "pairs_fit"), [(200, True), (78, True), (47, True), (30, False), (4, False)])
def test_waves_hold_every_engine_once_and_keep_pairs_together_if_they_fit(gibibytes, pairs_fit):
    jobs = plan()
    waves = launcher.waves(jobs, gibibytes)
    assert sorted(job.name for wave in waves for job in wave) == sorted(job.name for job in jobs)
    assert all(len(wave) == 1 or sum(job.gibibytes for job in wave) < gibibytes for wave in waves)
    assert (sum(len({job.setup_name for job in wave}) for wave in waves) == len(setups.PUBLISHED)) == pairs_fit
    assert (len(waves) == 1) == (gibibytes == 200)


def has_ended(pid):
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Returns each fake engine's last record, once it has seen that no process and no model is left."""
    monkeypatch.setattr(launcher, "WORKER", (sys.executable, "-S", Path(__file__).with_name("fake_worker.py")))
    monkeypatch.setattr(launcher, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(launcher, "_TURN_SECONDS", 0)

    def run(jobs, gibibytes=200, seconds=100, patience=60):
        models = []

        def write_model(_setup, folder):
            folder.mkdir()
            models.append(folder)

        limits = launcher.Limits(gibibytes, seconds, patience)
        records = {job.name: record for job, record in launcher.run(jobs, limits, tmp_path, write_model)}
        assert models and not any(folder.parent.exists() for folder in models)
        assert all(has_ended(record.memory["scheduler"]) for record in records.values() if record.memory)
        return records

    return run


def test_an_engine_is_timed_only_while_all_others_are_idle(launch):
    records = launch(plan("v32-h16-fp8", "v32-h16-bf16")).values()
    starts, times, checks = (sorted(own.seconds[step] for own in records) for step in ("start", "time", "check"))
    assert len(times) == 4 and not any(own.errors for own in records)
    assert max(end for _, end in starts) < times[0][0] and times[-1][1] < checks[0][0]
    assert all(earlier[1] < later[0] for earlier, later in pairwise(times))


@pytest.mark.parametrize(("step", "done"), [("start", []), ("time", ["start"]), ("check", ["start", "time"])])
def test_a_crash_is_reported_with_its_error_and_the_other_engine_goes_on(launch, step, done):
    stock, ours = launch(plan("v32-h16-fp8", settings=[f"stock_{step}=crash"])).values()
    assert stock.errors == {step: "Crashed: ValueError: out of luck"} and list(stock.seconds) == done
    assert not ours.errors and "check" in ours.seconds


def test_an_engine_that_hangs_is_stopped_and_the_other_goes_on(launch):
    stock, ours = launch(plan("v32-h16-fp8", settings=["stock_time=hang"]), patience=6).values()
    assert stock.errors["time"].startswith("Timeout") and not ours.errors and "check" in ours.seconds


def test_no_engine_starts_after_the_time_is_up(launch):
    stock, ours = launch(plan("v32-h16-fp8", settings=["stock_start=hang"]), gibibytes=1, seconds=0.5).values()
    assert stock.errors["start"].startswith("Timeout: stopped")
    assert ours.errors == {"start": "Timeout: no time was left"}


@pytest.fixture
def picked():
    """More than a block of causal rows, some shorter than K, and their picks by float64 scores."""
    generator = torch.Generator().manual_seed(0)
    q, weights, keys = (torch.randn(shape, generator=generator) for shape in ((70, 8, 128), (70, 8), (300, 128)))
    lengths = torch.linspace(20, 300, 70).int()
    names = torch.randperm(1000, generator=generator)[:300]
    scores = torch.einsum("rh,rhk->rk", weights.double(), (q.double() @ keys.double().T).relu())
    best = scores.masked_fill(torch.arange(300) >= lengths[:, None], -math.inf).topk(K)
    return Request(q, weights, lengths, keys, names), names[best.indices].where(best.values > -math.inf, -1), scores


def verdicts(request, ours, stock):
    tally = Tally()
    tally.add_picks(request, ours.int(), stock.int())
    return {name: finding.passed for name, finding in tally.findings()}


def test_right_picks_pass_in_any_order_and_the_planted_one_is_caught(picked):
    request, picks, _ = picked
    found = verdicts(request, picks.flip(1), picks)
    assert found["picks"] and found["control"]


@pytest.mark.parametrize("fault", ["worst key", "twice", "unseen", "no key's", "left out"])
def test_one_wrong_pick_fails_even_if_stock_has_it_too(picked, fault):
    request, picks, scores = picked
    wrong = {
        "worst key": request.names[scores[40, : request.lengths[40]].argmin()],
        "twice": picks[40, 0],
        "unseen": request.names[-1],
        "no key's": 1000,
        "left out": -1,
    }
    picks[40, -1] = wrong[fault]
    assert not verdicts(request, picks, picks)["picks"]


@pytest.mark.parametrize(
    ("ours", "share"), [([-1, 7, 2, 5], "100."), ([2, 5, 8, -1], "66."), ([2, 5, 5, -1], "66."), ([2, 5, 7, 9], "75.")]
)
def test_lists_without_scores_must_hold_the_same_picks_once(ours, share):
    tally = Tally()
    tally.add_overlap(torch.tensor([ours]), torch.tensor([[5, 2, 7, -1]]))
    finding = dict(tally.findings())["picks"]
    assert finding.words.startswith(share) and finding.passed == (share == "100.")


def test_the_control_fails_where_all_scores_are_alike(picked):
    request, picks, _ = picked
    found = verdicts(request._replace(keys=request.keys[:1].expand(300, -1)), picks, picks)
    assert found["picks"] and not found["control"]


@pytest.mark.parametrize(("factor", "passed"), [(1.02, True), (1.04, False), (math.nan, False)])
def test_values_are_judged_by_their_worst_row(factor, passed):
    stock, tally = torch.ones(50, 4, 8), Tally()
    assert not dict(tally.findings())["values"].passed
    tally.add_values("heads", stock.index_fill(0, torch.tensor(7), factor), stock)
    tally.add_values("heads", stock, stock)
    assert dict(tally.findings())["values"].passed == passed


def test_the_judge_reads_back_what_was_stored():
    values, slots = torch.randn(3, 576, generator=torch.Generator().manual_seed(0)), torch.tensor([130, 5, 64])
    keys, tokens = kvsieve.new_cache(3, 64, device="cpu"), kvsieve.new_mla_cache(3, 64, device="cpu")
    kvsieve.store_keys(keys, values[:, :128], slots.int())
    kvsieve.store_mla_tokens(tokens, values[:, :512].bfloat16(), values[:, 512:].bfloat16(), slots.int())
    assert judge.relative_error(judge.read_index_keys(keys.flatten(1), slots), values[:, :128]) < 0.04
    assert judge.relative_error(judge.read_latents(tokens.view(192, 1, -1), slots), values) < 0.04


class NoisyClient(Client):
    """An engine whose log-probabilities move by so much from each answer to the next."""

    def __init__(self, noise, order_file):
        super().__init__(order_file)
        self.noise, self.generator, self.cached = noise, torch.Generator().manual_seed(0), 0

    def _call(self, name, **_arguments):
        if name == "get_server_info":
            return {"internal_states": [{"kvsieve": {}}]}
        logprobs = (torch.linspace(-9, -1, 256) + self.noise * torch.randn(256, generator=self.generator)).tolist()
        facts = {
            "completion_tokens": 16,
            "cached_tokens": self.cached,
            "output_token_logprobs": [(logprobs[-1], 255, None)] * 16,
            "output_token_ids_logprobs": [[(value, token, None) for token, value in enumerate(logprobs)]] * 16,
        }
        self.cached = 8192
        return [{"meta_info": facts}]

    def _try_to_flush(self):
        self.cached = 0
        return True


@pytest.mark.parametrize(("noise", "passed"), [(0, [True] * 3), (1e-5, [False, True, True]), (2, [False] * 3)])
def test_repeats_need_the_same_bits_and_other_ways_only_near_logits(tmp_path, noise, passed):
    findings = dict(repeats.compare_runs(NoisyClient(noise, tmp_path / "order")))
    assert [findings[name].passed for name in repeats.FINDINGS] == passed


def trace_of(path, launches):
    """A launch is a name, a number of kernels and a span. Its kernels take 4 us each, on two streams."""
    events = [{"cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 1e6}]
    for index, (name, count, span) in enumerate(launches):
        for kernel in range(count):
            start = 1000 * index + (span - 4) * kernel / max(count - 1, 1)
            place = {"correlation": index, "stream": kernel % 2}
            events.append({"cat": "kernel", "name": f"void {name}", "ts": start, "dur": 4, "args": place})
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events[::-1]}).encode()))
    return timing.read_launches(path)


def test_a_step_is_the_median_span_of_each_of_its_graphs_once_they_have_settled(tmp_path):
    launches = [("smaller batch", 25, 10)] * 2
    for span in (900, 900, 900, 104, 100, 102, 900):
        launches += [("metadata", 3, 12), ("draft", 20, 50), ("model", 40, span), ("sampling", 1, 4)]
    step = timing.describe_step(timing.typical_step(trace_of(tmp_path / "trace.json.gz", launches)))
    assert step["us"] == pytest.approx(50 + 102)
    assert list(step["kernels"].items()) == [("model", 40 * 4 / setups.LAYERS), ("draft", 20 * 4 / setups.LAYERS)]
    assert [graph[0].start for graph in step["timeline"]] == [0, 0]


def test_a_profile_without_graphs_gives_no_figure(tmp_path):
    with pytest.raises(RuntimeError, match="no CUDA graph"):
        timing.typical_step(trace_of(tmp_path / "trace.json.gz", [("eager", 1, 4)] * 50))


def test_the_results_keep_and_show_figures_findings_and_failures(command, tmp_path, capsys):
    runs = runs_of("v32-h16-fp8")
    assert not report_of(runs).failures()  # though stock does not repeat
    runs["v32-h16-fp8.kvsieve"][1].findings["decode picks"] = Finding("margin 0.9", False)
    runs["v32-h16-fp8.stock"][1].errors["check"] = "Timeout: stopped"
    report_of(runs).save(tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert [line for _, line in report.failures()] == [
        "sglang/v32-h16-fp8/check decode picks, kvsieve-sglang: wrong result: margin 0.9",
        "sglang/v32-h16-fp8/failures check, sglang: Timeout: stopped",
    ]
    results.print_report(report)
    shown = " ".join(capsys.readouterr().out.split())
    assert "v32-h16-fp8 decode-32 2,000 1,000 us 2.00x" in shown and "topk(Params) 15.0" in shown
    assert "v32-h16-fp8.stock, repeats: 1 of 3 runs" in shown and shown.count("FAILED") == 2
    assert command("bench", "--from", tmp_path / "run.json").code == 0
