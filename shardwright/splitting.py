"""Deals examples to splits by a hash, so that each stays where it is as the data grows."""

import bisect
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Collection, Mapping

from shardwright.errors import BuildError, UsageError

DEFAULT_SPLIT = "train"
_SALT = b"shardwright-deal"


@dataclasses.dataclass(frozen=True)
class Fractions:
    names: tuple[str, ...]
    bounds: tuple[float, ...]  # Where each share but the last ends.

    @classmethod
    def parse(cls, text: str) -> "Fractions":
        """Reads `train=0.8,test=0.2`, or the same in percent. The order makes no difference."""
        try:
            pairs = sorted((name.strip(), share) for name, share in _pairs(text))
            shares = [float(s.strip(" %")) / (100 if "%" in s else 1) for _, s in pairs]
        except ValueError as error:
            raise UsageError(
                f"Write split_fractions like train=0.8,test=0.2, not {text!r}"
            ) from error
        if len(dict(pairs)) < len(pairs) or not all(share > 0 for share in shares):
            raise UsageError(f"split_fractions {text!r} must give each split one share above 0")
        if not math.isclose(sum(shares), 1):
            raise UsageError(f"split_fractions {text!r} add up to {sum(shares):g}, not 1")
        return cls(tuple(dict(pairs)), tuple(itertools.accumulate(shares[:-1])))

    def split_of(self, key: str) -> str:
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8, salt=_SALT)
        return self.names[bisect.bisect(self.bounds, int.from_bytes(digest.digest()) / 2**64)]

    def require_room(self, existing: Collection[str]) -> None:
        """The fractions divide `train`, and other splits stay as they are."""
        if DEFAULT_SPLIT not in existing:
            found = ", ".join(sorted(existing))
            raise UsageError(f"split_fractions divide the split train, and there is only {found}")
        if taken := sorted(set(self.names) & set(existing) - {DEFAULT_SPLIT}):
            raise UsageError(f"split_fractions name {taken[0]}, which the source already has")

    def require_filled(self, filled: Collection[str]) -> None:
        if empty := sorted(set(self.names) - set(filled)):
            raise BuildError(f"Split {empty[0]} is empty: its share of so few inputs came to none")


def as_text(fractions: str | Mapping[str, float]) -> str:
    """The form that the settings keep."""
    if isinstance(fractions, Mapping):
        fractions = ",".join(f"{name}={share}" for name, share in fractions.items())
    Fractions.parse(fractions)
    return ",".join(sorted(fractions.replace(" ", "").split(",")))


def _pairs(text: str) -> list[list[str]]:
    return [part.split("=") for part in text.split(",")]
