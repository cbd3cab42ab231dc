"""Adversarial training as it is usually written in PyTorch."""

import torch
from torch.nn import functional as F


def divergence(logits, clean_logits):
    logs = logits.log_softmax(1), clean_logits.log_softmax(1)
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def examples(model, x, y, method, eps, steps):
    model.eval()
    if method == "trades":
        with torch.no_grad():
            clean = model(x)
        point = x + 0.001 * torch.randn_like(x)
    else:
        point = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)
    stride = 1.25 * eps if method == "fgsm" else 2.5 * eps / steps
    for _ in range(steps):
        logits = model(point.requires_grad_())
        loss = divergence(logits, clean) if method == "trades" else F.cross_entropy(logits, y)
        (gradient,) = torch.autograd.grad(loss, point)
        point = (point.detach() + stride * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    model.train()
    return point


def epoch(model, images, labels, job):
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), 1e-4, fused=True)
    for x, y in zip(images.split(job["batch"]), labels.split(job["batch"]), strict=True):
        point = examples(model, x, y, job["method"], job["eps"], job["steps"])
        if job["method"] == "trades":
            clean = model(x)
            loss = F.cross_entropy(clean, y) + 6 * divergence(model(point), clean)
        else:
            loss = F.cross_entropy(model(point), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
