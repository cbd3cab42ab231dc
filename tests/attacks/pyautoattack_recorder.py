"""Records pyautoattack's iterates. Runs under the peers' Python, one case per line of JSON."""

import json
import sys
from unittest import mock


def record_iterates(case):
    """Runs one member of AutoAttack, with `case["draws"]` in place of PyTorch's random numbers.

    Each iterate is recorded and then overwritten with that of `case["iterates"]`, so that rounding
    errors do not accumulate.
    """
    import pyautoattack
    import torch

    torch.set_num_threads(1)
    w1, w2, w3, bias = (torch.tensor(case["params"][name]) for name in ("w1", "w2", "w3", "b"))
    draws, iterates, took_gradient = iter(case["draws"]), [], []

    def classify_images(images):
        took_gradient.append(images.requires_grad)
        is_iterate = {
            "fab": any(took_gradient[-2:]),  # Each gradient is followed by a forward pass.
            "square": 1 < len(took_gradient) <= len(case["iterates"]) + 1,
        }.get(case["member"], images.requires_grad)
        if is_iterate:
            values = images.data.permute(0, 2, 3, 1)
            iterates.append(values.flatten().tolist())
            values.copy_(torch.tensor(case["iterates"][len(iterates) - 1]).view(values.shape))
        pixels = images.permute(0, 2, 3, 1).reshape(len(images), -1)
        return torch.tanh((pixels - 0.5) @ w1) @ w2 + (pixels.detach() - 0.5) @ w3 + bias

    def get_next_draw(template):
        draw = torch.tensor(next(draws), dtype=torch.float32)
        return draw.reshape(getattr(template, "shape", template)).contiguous()

    ensemble = pyautoattack.AutoAttack(classify_images, seed=0, **case["ensemble"])
    member = getattr(ensemble, case["member"])
    if "apgd_steps" in case:  # The constructor derives the checkpoints from `n_iter`.
        configured = {
            name: getattr(member, name) for name in ("norm", "eps", "n_restarts", "use_largereps")
        }
        member = type(member)(classify_images, n_iter=case["apgd_steps"], **configured)
    vars(member).update(case["settings"])
    image = torch.tensor(case["image"]).permute(2, 0, 1)[None].contiguous()
    with mock.patch.multiple(
        torch, **dict.fromkeys(["rand", "randn", "randn_like"], get_next_draw)
    ):
        member.perturb(image, torch.tensor([case["label"]]))
    return iterates


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(record_iterates(json.loads(line))), flush=True)
