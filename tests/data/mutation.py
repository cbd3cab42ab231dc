"""Seeded mutation of a valid file, for fuzzing a loader."""

import random
import re
import warnings

import numpy as np

from advjax.core.errors import InputError

BYTE_TOKENS = [b"\0", b"\xff", b"\x80", b"\xff" * 8, b"\0" * 8, b"\xff" * 9 + b"\x01"]


def mutate_bytes(content, tokens, generator):
    for _ in range(generator.choice([1, 1, 2, 4])):
        start = generator.randrange(len(content) + 1)
        end = start + generator.choice([0, 1, 1, 4, 30])
        token = generator.choice(tokens)
        words = [match.span() for match in re.finditer(rb"\w+", content)] or [(0, 0)]
        start, end, replacement = generator.choice(
            [
                (start, end, token),
                (start, end, content[start:end] * generator.choice([0, 2, 50])),
                (start, start + 1, generator.randbytes(1)),
                (start, start + len(token), token),
                *[(*generator.choice(words), token)] * 3,
            ]
        )
        content = content[:start] + replacement + content[end:]
    return content if generator.random() < 0.95 else content[: generator.randint(0, len(content))]


def fuzz_loader(load, content, tokens, seeds):
    """Asserts that `load(mutant)` gives a valid Dataset or an InputError. Returns the former's
    count."""
    loaded_count = 0
    for seed in seeds:
        mutant = mutate_bytes(content, [*tokens, *BYTE_TOKENS], random.Random(seed))
        try:
            with warnings.catch_warnings(action="ignore"):
                images, labels = load(mutant)
        except InputError:
            continue
        except Exception as error:
            error.add_note(f"Seed {seed} gave {mutant!r}")
            raise
        assert (images.ndim, labels.shape, labels.dtype) == (4, images.shape[:1], np.int32), mutant
        assert labels.min() >= 0, mutant
        loaded_count += 1
    return loaded_count
