"""The number by which CatBoost knows a label: the low half of CityHash64 of the label's text.

CityHash is by Geoff Pike and Jyrki Alakuijala. CatBoost uses the first version of CityHash. The
packages of that name provide later versions, which give other numbers.
"""

from __future__ import annotations

from collections.abc import Hashable
from struct import unpack_from

HASH_RANGE = 2**32

# Sums and products are masked to 64 bits only where their higher bits would affect the result.
_WORD = 2**64 - 1
_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_PAIR_FACTOR = 0x9DDFEA08EB382D69


def label_hash(label: Hashable) -> int | None:
    """Returns CatBoost's hash of text or of a whole number's digits, or None for other labels."""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        label = str(int(label))
    if isinstance(label, str):
        label = label.encode(errors="surrogatepass")
    if not isinstance(label, bytes):
        return None
    size = len(label)
    hasher = _tiny if size <= 16 else _short if size <= 32 else _medium if size <= 64 else _long
    return hasher(label, size) % HASH_RANGE


def _words(data: bytes, start: int, count: int) -> tuple[int, ...]:
    return unpack_from(f"<{count}Q", data, start)


def _rotate(word: int, bits: int) -> int:
    word &= _WORD
    return (word >> bits | word << 64 - bits) & _WORD


def _mix(word: int) -> int:
    word &= _WORD
    return word ^ word >> 47


def _pair(low: int, high: int) -> int:
    mixed = _mix((low ^ high) * _PAIR_FACTOR)
    return _mix((high ^ mixed) * _PAIR_FACTOR) * _PAIR_FACTOR & _WORD


def _tiny(data: bytes, size: int) -> int:
    if size > 8:
        first, last = (int.from_bytes(part, "little") for part in (data[:8], data[-8:]))
        return _pair(first, _rotate(last + size, size)) ^ last
    if size >= 4:
        first, last = (int.from_bytes(part, "little") for part in (data[:4], data[-4:]))
        return _pair(size + (first << 3), last)
    if not size:
        return _K2
    return _mix((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K3) * _K2


def _short(data: bytes, size: int) -> int:
    (a, b), (d, c) = _words(data, 0, 2), _words(data, size - 16, 2)
    a, c = a * _K1, c * _K2
    return _pair(_rotate(a - b, 43) + _rotate(c, 30) + d * _K0, a + _rotate(b ^ _K3, 20) - c + size)


def _medium(data: bytes, size: int) -> int:
    def fold(start: int, second: int, third: int, last: int) -> tuple[int, int]:
        total = start + second + third
        turned = _rotate(start + last, 52) + _rotate(start, 37) + _rotate(start + second, 7)
        return total + last, turned + _rotate(total, 31)

    head, tail = _words(data, 0, 4), _words(data, size - 32, 4)
    v = fold(head[0] + (size + tail[2]) * _K0, *head[1:])
    w = fold(head[2] + tail[0], *tail[1:])
    return _mix(_mix((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2


def _absorb(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    """Mixes four words and two seeds into two words."""
    first = a + words[0]
    total = first + words[1] + words[2]
    turned = _rotate(b + first + words[3], 21) + _rotate(total, 44)
    return (total + words[3]) & _WORD, (turned + first) & _WORD


def _long(data: bytes, size: int) -> int:
    """Hashes more than 64 bytes. The last 64 seed the state, which then absorbs blocks of 64."""
    tail = _words(data, size - 64, 8)
    y = tail[6] ^ _K1
    v, w = _absorb(tail[:4], size, y), _absorb(tail[4:], size * _K1, _K0)
    z = (tail[1] ^ _K0) + _mix(v[1]) * _K1
    x, y = _rotate(z + _words(data, 0, 1)[0], 39) * _K1, _rotate(y, 33) * _K1
    for start in range(0, size - 64, 64):
        block = _words(data, start, 8)
        x = _rotate(x + y + v[0] + block[2], 37) * _K1 ^ w[1]
        y = _rotate(y + v[1] + block[6], 42) * _K1 ^ v[0]
        z = _rotate(z ^ w[0], 33)
        v, w = _absorb(block[:4], v[1] * _K1, x + w[0]), _absorb(block[4:], z + w[1], y)
        x, z = z, x
    return _pair(_pair(v[0], w[0]) + _mix(y) * _K1 + z, _pair(v[1], w[1]) + x)
