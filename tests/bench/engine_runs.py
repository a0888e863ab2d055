"""Records like those of `kvsieve bench sglang`, made without an engine."""

from kvsieve.bench.sglang import results, setups
from kvsieve.bench.sglang.judge import Finding
from kvsieve.bench.sglang.timing import CASES, LONG_PREFILL
from kvsieve.bench.sglang.worker import STEPS, Record

MACHINE = {"kvsieve": "1.0, built with CUDA", "torch": "2.11", "device": "card A", "cpu": "cpu A", "sglang": "1.0.1"}
KERNELS = {
    "stock": {"deep_gemm::gemm<1, 2>(int)": 30.0, "deep_gemm::gemm<3, 4>(int)": 20.0, "topk(Params)": 15.0},
    "kvsieve": {"deep_gemm::gemm<1, 2>(int)": 48.0, "kvsieve::hopper::indexer_kernel<64>(a::Params)": 5.0},
}


def record_of(job):
    """Stock takes 2,000 us on every case, and does not repeat. The plug-in takes 1,000 and passes."""
    record, is_ours = Record(dict.fromkeys(STEPS, 1.0)), job.side == setups.OURS
    if "time" in job.parts:
        for case in CASES:
            kernels = {} if case == LONG_PREFILL else {"kernels": dict(KERNELS[job.side])}
            record.cases[case] = {"us": 1000.0 if is_ours else 2000.0, **kernels}
        record.memory = {"allocated": 4000.0 if is_ours else 4100.0, "reserved": 5000.0}
    if "repeat" in job.parts:
        record.findings["repeats"] = Finding(f"{3 if is_ours else 1} of 3 runs", is_ours)
    if "check" in job.parts:
        record.findings["draft extend picks"] = Finding("99.9% are stock's; margin 0.01", True)
        record.findings["draft extend control"] = Finding("caught 4 of 4", True)
    return record


def runs_of(*choices, settings=()):
    """By job."""
    return {job.name: (job, record_of(job)) for job in setups.plan(choices, None, settings)}


def report_of(runs, **facts):
    return results.report_of([*runs.values()], MACHINE | facts)
