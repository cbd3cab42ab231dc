"""A certificate's side of a verdict: the images that are proved safe."""

import dataclasses
from typing import Any

import numpy as np

from advjax.certify import Certificate
from advjax.certify.voting import ABSTAIN, Voting
from advjax.core.errors import InputError
from advjax.evaluation.verdict.record import Record, union
from advjax.evaluation.verdict.threats import Threat

_FALSE_ALARM = 1e-4


class UnsoundCertificateError(RuntimeError):
    """Attacks broke certified images: any, or more than a probabilistic certificate allows."""


class Bracket:
    """Runs a certificate on the correctly classified images, and holds it to its word.

    Attributes:
        certified: each image's flag, for each threat that has been asked about.
        radii: the largest radius proved for each image.
        fallen: the images that were certified and then broken. `insist` withdraws their proofs.
    """

    def __init__(self, certificate: Certificate, record: Record, progress: bool) -> None:
        self.certificate, self._record, self._progress = certificate, record, progress
        self.certified: dict[Threat, np.ndarray] = {}
        self.fallen = union([])
        self.radii = np.zeros(len(record.labels))

    def safe(self, threat: Threat) -> np.ndarray:
        """Ask about the largest radius first, since what holds there holds within it."""
        record, certificate = self._record, self.certificate.replace(eps=threat.eps)
        safe = np.any([np.zeros(len(self.radii), bool), *self.certified.values()], axis=0)
        if self.certified and certificate.measures_radius:
            safe = self.radii > record.allowance(threat)
        elif len(rows := np.flatnonzero(record.correct & ~safe)):
            problem = record.model, record.clean(rows), record.labels[rows]
            proof = certificate(*problem, key=record.key(), progress=self._progress)
            safe[rows], self.radii[rows] = proof.certified, proof.radius
        self.certified[threat] = safe
        return safe

    def broken(self) -> np.ndarray:
        survives = self._record.survives
        return union(np.flatnonzero(safe & ~survives(t)) for t, safe in self.certified.items())

    def insist(self) -> None:
        """Raises an error unless every certified image held, or chance explains the others."""
        from scipy import stats  # Slow to import.

        record, certificate, rows = self._record, self.certificate, self.broken()
        self.fallen, claims = rows, np.any(list(self.certified.values()), axis=0).sum()
        for threat, safe in self.certified.items():
            safe &= record.survives(threat)
        self.radii[rows] = 0
        if len(rows) and isinstance(certificate, Voting):
            examples = record.examples[certificate.norm][rows]
            seen = np.asarray(certificate.predict(record.model, examples, key=record.key()))
            rows = rows[(seen != ABSTAIN) & (seen != record.labels[rows])]
        # The proof may err, and so may that last look.
        chance = stats.binom.sf(len(rows) - 1, claims, min(1, 2 * certificate.alpha))
        if chance < _FALSE_ALARM:
            raise UnsoundCertificateError(
                f"Images {rows.tolist()} were certified, then broken: the certificate is unsound."
            )

    def settings(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self.certificate)  # type: ignore[call-overload]
        del fields["eps"]
        return {"name": type(self.certificate).__name__, "alpha": self.certificate.alpha, **fields}


def check_certificate(certificate: Any, threats: list[Threat]) -> None:
    if not isinstance(certificate, Certificate):
        raise InputError(f"certificate is {certificate!r}; give one, such as certify.CROWN().")
    if certificate.norm not in dict(threats):
        raise InputError(f"The certificate is for {certificate.norm}, which is not evaluated.")
