"""Measures the verdict and advjax's AutoAttack against the original. See docs/benchmarks.md."""

import argparse
import json
import statistics
import sys

import tables
from run import Worker, add_paths, base_job

TIMED = {"cifar10_resnet2b": 2 / 255, "mnist_cnn_a_adv": 0.3}


def strength(options):
    """Survivors and cost on the cases for which the original's results are on file."""
    ours, rows, ratios = Worker(sys.executable, "ours.py"), [], {}
    for path in sorted((options.assets / "reference").glob("autoattack_*.json")):
        case = json.loads(path.read_text())
        job = base_job(case["model"], options.assets) | {"case": "verdict"}
        job |= {name: case[name] for name in ("norm", "eps", "indices")}
        found = [ours(job | {"seed": seed}) for seed in range(options.seeds)]
        cost = statistics.mean(each["cost"] for each in found)
        ratio = (case["forward"] + 2 * case["backward"]) / cost
        ratios.setdefault(case["norm"], []).append(ratio)
        rows.append(
            {
                "Model": f"`{case['model']}`",
                "Threat": f"{case['norm']} {case['eps']:.3g}",
                "Images": len(case["indices"]),
                "Original": case["robust"],
                "`AutoAttack`": ours(job | {"case": "autoattack", "seed": 0})["survivors"],
                "`evaluate`": ", ".join(str(each["survivors"]) for each in found),
                "Cheaper": f"{ratio:.1f}x",
            }
        )
        print(rows[-1], file=sys.stderr)
    means = [f"{statistics.geometric_mean(r):.1f}x in {norm}" for norm, r in ratios.items()]
    return f"{tables.table(rows)}\n\nIn the geometric mean, it is {' and '.join(means)} cheaper."


def speed(options):
    """Each of advjax's times is from a new process, so all compilation counts."""
    peers, rows = Worker(options.peers, "peers.py"), []
    for model, eps in TIMED.items():
        job = base_job(model, options.assets) | {"norm": "linf", "eps": eps, "seed": 0}
        job |= peers(job | {"case": "tune", "images": 256}) | {"images": options.images}
        found = {"pyautoattack": peers(job | {"case": "autoattack"})}
        own_cases = {"`AutoAttack`": "autoattack"} if options.own_autoattack else {}
        for name, case in (own_cases | {"`evaluate`": "verdict"}).items():
            found[name] = Worker(sys.executable, "ours.py")(job | {"case": case})
        cells = {name: f"{f['survivors']}, {f['seconds']:.1f} s" for name, f in found.items()}
        lead = found["pyautoattack"]["seconds"] / found["`evaluate`"]["seconds"]
        threat = {"Model": f"`{model}`", "Threat": f"linf {eps:.3g}", "Images": options.images}
        rows.append(threat | cells | {"Lead": f"{lead:.1f}x"})
        print(rows[-1], file=sys.stderr)
    return tables.table(rows)


if __name__ == "__main__":
    parts = {"strength": strength, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, default=3, help="the keys for each case's verdict")
    parser.add_argument("--images", type=int, default=1000, help="for the timed cases")
    parser.add_argument("--own-autoattack", action="store_true", help="also time advjax's")
    options = parser.parse_args()
    for part in options.parts:
        print(parts[part](options), end="\n\n", flush=True)
