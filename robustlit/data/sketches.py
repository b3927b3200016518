"""Descriptions of a set that a checkpoint may hold, because no single image can be checked against them.

Each works on the keys of ``identity.py``. A `Recorded` answers to the whole set alone. A `Sketch` holds hashes of
triples of keys, so it answers only to someone who has all three images of one.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from hashlib import blake2b, sha256, shake_256
from itertools import combinations

import numpy as np

from robustlit.data.storage import KEY
from robustlit.errors import InputError
from robustlit.settings.data import MAX_PACKED, Recorded, Sketch

_BUCKET_SIZE = 6
_BUCKETS_USED = 256
_TRIPLES_KEPT = 256
# With 48 bits a triple, an unrelated set then matches a sketch at most once in a million times.
_TRIPLE_BYTES, _TRIPLES_TRIED = 6, 2**20


def describe(keys: np.ndarray, labels: np.ndarray, seen: np.ndarray) -> Recorded | None:
    """None if the flags ``seen`` are too many and too mixed to keep."""
    digest, distinct = _canonical(keys, labels)
    packed = b64encode(zlib.compress(np.packbits(np.isin(distinct, keys[seen])).tobytes(), 9)).decode()
    return Recorded(digest=digest, seen=packed) if len(packed) <= MAX_PACKED else None


def look_up(keys: np.ndarray, labels: np.ndarray, known: Sequence[Recorded]) -> np.ndarray | None:
    """The flags of a set that was described, in whatever order its images are now."""
    digest, distinct = _canonical(keys, labels)
    if not (match := next((entry for entry in known if entry.digest == digest), None)):
        return None
    try:
        bits = zlib.decompressobj().decompress(b64decode(match.seen), len(distinct))
        return np.isin(keys, distinct[np.unpackbits(np.frombuffer(bits, np.uint8))[: len(distinct)].astype(bool)])
    except (zlib.error, IndexError):
        raise InputError("data.held_out is damaged: its flags do not fit its set") from None


def sketch(keys: np.ndarray) -> Sketch:
    """Keeps the triples that lie closest together, since a part of a set is often a run of it or a class."""
    buckets = max(len(np.unique(keys)) // _BUCKET_SIZE, 1)
    closest = sorted(_triples(keys, buckets), key=lambda rows: max(rows) - min(rows))[:_TRIPLES_KEPT]
    return Sketch(buckets=buckets, triples=b64encode(b"".join(sorted(_hashes(keys, iter(closest))))).decode())


def shares_a_triple(keys: np.ndarray, other: Sketch) -> bool:
    packed = b64decode(other.triples)
    kept = {packed[start : start + _TRIPLE_BYTES] for start in range(0, len(packed), _TRIPLE_BYTES)}
    return not kept.isdisjoint(_hashes(keys, _triples(keys, other.buckets)))


def _canonical(keys: np.ndarray, labels: np.ndarray) -> tuple[str, np.ndarray]:
    """A digest of the images and their grouping into classes, and the distinct keys in an order of their own.

    That order is drawn from the whole set. In a sorted one, a key would give away its place and so its flag.
    """
    classes = sorted(np.sort(keys[labels == label]).astype(KEY).tobytes() for label in np.unique(labels))
    content, distinct = b"".join(sha256(members).digest() for members in classes), np.unique(keys)
    draws = np.frombuffer(shake_256(content).digest(distinct.nbytes), KEY)
    # The letter keeps a hash from being read back from YAML as a number.
    return f"h{sha256(content).hexdigest()[:32]}", distinct[draws.argsort(stable=True)]


def _triples(keys: np.ndarray, buckets: int) -> Iterator[tuple[int, ...]]:
    """Rows whose keys fall into one bucket, in the order of their keys. Buckets keep the search short."""
    distinct, rows = np.unique(keys, return_index=True)
    places, used = distinct % np.uint64(buckets), min(buckets, _BUCKETS_USED)
    most = int((6 * _TRIPLES_TRIED / used) ** (1 / 3))
    for bucket in range(used):
        yield from combinations(rows[places == bucket][:most].tolist(), 3)


def _hashes(keys: np.ndarray, triples: Iterator[tuple[int, ...]]) -> Iterator[bytes]:
    words = [key.to_bytes(KEY.itemsize) for key in keys.tolist()]
    return (blake2b(words[a] + words[b] + words[c], digest_size=_TRIPLE_BYTES).digest() for a, b, c in triples)
