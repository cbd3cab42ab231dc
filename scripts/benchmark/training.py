"""Times a step of adversarial training beside the same step in PyTorch. See docs/benchmarks.md."""

import argparse
import sys

import tables
from run import Worker, add_paths, base_job

# The batches in a timed epoch, which take a second or two.
BATCHES = {
    "mnist_cnn_a_adv": 32,
    "mnist_lenet5_adv": 6,
    "cifar10_resnet2b": 16,
    "cifar10_resnet20": 2,
}
METHODS = {"fgsm": 1, "pgd": 10, "trades": 10}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options, rows = parser.parse_args(), []
    ours, peers = Worker(sys.executable, "ours.py"), Worker(options.peers, "peers.py")
    for model, batches in BATCHES.items():
        for method in options.methods:
            batches_now = batches * (4 if method == "fgsm" else 1)
            job = base_job(model, options.assets) | {"case": "training", "method": method}
            job |= {"eps": 0.03, "steps": METHODS[method], "batch": 64, "images": 64 * batches_now}
            own, theirs = (1000 * side(job)["seconds"] / batches_now for side in (ours, peers))
            cells = {"advjax": f"{own:.1f} ms", "PyTorch": f"{theirs:.1f} ms"}
            rows.append(
                {"Model": f"`{model}`", "Method": method, **cells, "Lead": f"{theirs / own:.2f}x"}
            )
            print(rows[-1], file=sys.stderr)
    print(tables.table(rows))
