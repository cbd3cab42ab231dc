"""Times advjax beside its peers, on the same weights and images. See docs/benchmarks.md."""

import argparse
import json
import math
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import cases
import tables

from advjax.models import PUBLISHED

HERE = Path(__file__).parent
_COMPILING = 60  # Seconds that advjax gets beyond its calls.


class Worker:
    """A process that takes one job at a time, and is idle between them."""

    def __init__(self, python, script):
        self.command, self.process = [python, HERE / script], None

    def __call__(self, job, seconds=threading.TIMEOUT_MAX):
        """The job's figures; None if it takes longer, since compiled code cannot be interrupted."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = self.process or subprocess.Popen(self.command, text=True, **pipes)
        print(json.dumps(job), file=self.process.stdin, flush=True)
        timer = threading.Timer(seconds, self.process.kill)
        timer.daemon = True
        timer.start()
        line = self.process.stdout.readline()
        timer.cancel()
        if line:
            return json.loads(line)
        if self.process.wait() != -signal.SIGKILL:
            sys.exit(f"{job['case']} failed on {job['model']}.")
        self.process = None
        return None


def base_job(name, assets):
    if name in cases.HUB:
        job = {"model": name, "architecture": cases.HUB[name].architecture, "weights": name}
        photographs = str(assets / "data" / "imagenet_nips17")
        return job | {"mean": None, "std": None, "photographs": photographs}
    return {
        "model": name,
        "architecture": cases.MODELS[name].architecture,
        "mean": PUBLISHED[name].mean,
        "std": PUBLISHED[name].std,
        "weights": str(assets / "models" / f"{name}.safetensors"),
        "data": str(assets / "data" / f"{name.split('_')[0]}_test.npz"),
    }


def add_paths(parser):
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("--assets", required=True, type=Path, help="holds models/ and data/")


def measure(job, scale, ours, peers):
    """Every library's figures for one case on one model, or none if advjax needs too long."""
    if job["case"] == "mutation":
        count, libraries = cases.MUTATION_IMAGES, cases.MUTATION_PEERS
        affordable = 0 if job["model"] in cases.HUB else math.inf
    else:
        case = cases.CASES[job["case"]]
        count, libraries = cases.MODELS[job["model"]].images * case.share, case.peers.split()
        affordable = job["time_limit"] / (job["pass_seconds"] * cases.likely_passes(case))
    job, figures = job | {"images": int(min(max(1, count * scale), affordable))}, {}
    patience = _COMPILING + job["time_limit"] * (job["seeds"] + 1)  # A cold call and warm ones.

    def add(library, worker, **changes):
        if found := worker(job | {"library": library} | changes, patience):
            figures[library] = found | {"images": job["images"], "seeds": job["seeds"]}
            shown = {k: v for k, v in figures[library].items() if k not in ("flags", "version")}
            print(job["model"], job["case"], library, json.dumps(shown), file=sys.stderr)
        elif worker is peers:
            figures[library] = {"error": "TimeoutError"}
        return found

    if not job["images"] or not add("advjax", ours):
        print(job["model"], job["case"], "is left out: too long", file=sys.stderr)
        return {}
    for library in libraries:
        add(library, peers)
    if job["case"] != "mutation" and case.attack in cases.CAN_STOP:
        best = min(figures[library].get("median", math.inf) for library in libraries)
        if best < math.inf:
            add("advjax-stopped", ours, overrides={"good_enough": best})
    if len({found["device"] == "cpu" for found in figures.values() if "device" in found}) > 1:
        sys.exit("One side ran on a CPU and the other on a GPU; install both for the same.")
    return figures


def main():
    names, small = [*cases.CASES, "mutation"], [m for m in cases.MODELS if m not in cases.HUB]
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--models", nargs="+", choices=cases.MODELS, default=small)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of images")
    parser.add_argument("--seeds", type=int, default=1, help="strength is the mean over them")
    parser.add_argument("--time-limit", type=int, default=60, help="seconds for one call")
    parser.add_argument("--record", type=Path, default="benchmark.json", help="gathers the rows")
    parser.add_argument("--page", type=Path, default="benchmark.md", help="gets their tables")
    options = parser.parse_args()

    record = json.loads(options.record.read_text()) if options.record.exists() else {}
    ours, peers = Worker(sys.executable, "ours.py"), Worker(options.peers, "peers.py")
    with tempfile.TemporaryDirectory() as scratch:
        for model in options.models:
            job = base_job(model, options.assets) | {"mutants": f"{scratch}/mutants.npz"}
            job |= {"seeds": options.seeds, "time_limit": options.time_limit}
            images = cases.MODELS[model].images
            if model in cases.HUB:
                job["data"] = f"{scratch}/photographs.npz"
                ours(job | {"case": "photographs", "images": int(8 * images * options.scale) + 2})
            tuning = job | {"case": "tune", "images": images * (1 if model in cases.HUB else 2)}
            job |= ours(tuning) | peers(tuning)
            for case in options.cases:
                figures = measure(job | {"case": case}, options.scale, ours, peers)
                record.setdefault(case, {})[model] = figures
                options.record.write_text(json.dumps(record))
                options.page.write_text(tables.page(record))


if __name__ == "__main__":
    main()
