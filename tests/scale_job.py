"""A process of test_scale.py: `python -m tests.scale_job FOLDER PART [ADDRESS COUNT INDEX]`."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import advjax
from advjax import attacks, defenses, detectors, training
from advjax.engine import spans


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(144, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(jax.nn.tanh(self.norm(self.first(x.reshape(len(x), -1))))))


def figures(problem, own, part, key):
    model, images, labels = problem
    solved, solve = [], spans._solve

    def counted(loop, batch, rows, device, *rest):
        solved.append((device.id, len(batch.images)))
        return solve(loop, batch, rows, device, *rest)

    spans._solve = counted
    attack = attacks.PGD(eps=0.006, steps=5)
    found = advjax.run(attack, model, images, labels, key=key, batch_size=2)._asdict()
    spans._solve = solve
    found["lone"] = advjax.run(attack, model, images[:1], labels[:1], key=key, batch_size=2).images
    if part == "verdict":
        verdict = advjax.evaluate(model, images, labels, eps=0.005)
        found |= {"robust": verdict.robust, "examples": verdict.images, "solved": solved}
        return found | {"passes": verdict.forward_passes}
    settings = {"epochs": 2, "batch_size": 9, "optimizer": optax.sgd(0.1), "validation": 5}
    settings |= {"defense": defenses.FGSMTraining(eps=0.01), "checkpoints": own / "training"}
    trained = training.fit(Normed(nnx.Rngs(0)), images, labels, key=key, **settings)
    found["logits"] = trained(images)
    fitted = detectors.Mutation(mutants=9, operator="gf", rate=0.05, min_accuracy=0.5)
    found["scores"] = fitted.fit(model, images, labels, key=key).score(images)
    return found | {"solved": solved}


if __name__ == "__main__":
    folder, part, *cluster = sys.argv[1:]
    if cluster:
        address, count, index = cluster
        jax.distributed.initialize(
            address, int(count), int(index), coordinator_bind_address=address
        )
    from tests.problems import linear_problem  # It starts JAX, which must be joined first.

    own = Path(folder) / str(jax.process_index())
    own.mkdir(parents=True)
    np.savez(own / "figures.npz", **figures(linear_problem(count=37), own, part, jax.random.key(0)))
    if cluster:
        model, images, _ = linear_problem(seed=jax.process_index())
        try:
            advjax.predict(model, images)
        except advjax.InputError as error:
            print(error)
