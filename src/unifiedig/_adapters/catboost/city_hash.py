"""CityHash64, version 1.0, by Geoff Pike and Jyrki Alakuijala. CatBoost identifies a category by its low 32 bits.

CatBoost exposes its hashes only in an exported model file, and later versions of CityHash give other values. The
single-letter names are those of the published algorithm.
"""

from struct import unpack_from

_MASK = (1 << 64) - 1
_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_K3 = 0xC949D7C7509E6557
_PAIR_MULTIPLIER = 0x9DDFEA08EB382D69
_BLOCK_BYTES = 64


def compute_city_hash(data: bytes) -> int:
    """Return the unsigned 64-bit hash of `data`."""
    if len(data) <= 16:
        result = _hash_up_to_16_bytes(data)
    elif len(data) <= 32:
        result = _hash_up_to_32_bytes(data)
    elif len(data) <= _BLOCK_BYTES:
        result = _hash_up_to_64_bytes(data)
    else:
        result = _hash_blocks(data)
    return result & _MASK


def _read_word(data: bytes, offset: int) -> int:
    """Return the 64-bit word at `offset`, which counts from the end if it is negative."""
    word: int = unpack_from("<Q", data, offset)[0]
    return word


def _rotate_right(value: int, shift: int) -> int:
    value &= _MASK
    return (value >> shift | value << 64 - shift) & _MASK


def _mix_bits(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _hash_pair(low: int, high: int) -> int:
    a = _mix_bits((low ^ high) * _PAIR_MULTIPLIER)
    return _mix_bits((high ^ a) * _PAIR_MULTIPLIER) * _PAIR_MULTIPLIER


def _hash_up_to_16_bytes(data: bytes) -> int:
    length = len(data)
    if length > 8:
        b = _read_word(data, -8)
        return _hash_pair(_read_word(data, 0), _rotate_right(b + length, length)) ^ b
    if length >= 4:
        return _hash_pair(length + (int.from_bytes(data[:4], "little") << 3), int.from_bytes(data[-4:], "little"))
    if length == 0:
        return _K2
    y = data[0] + (data[length // 2] << 8)
    z = length + (data[-1] << 2)
    return _mix_bits(y * _K2 ^ z * _K3) * _K2


def _hash_up_to_32_bytes(data: bytes) -> int:
    a = _read_word(data, 0) * _K1
    b = _read_word(data, 8)
    c = _read_word(data, -8) * _K2
    d = _read_word(data, -16) * _K0
    low = _rotate_right(a - b, 43) + _rotate_right(c, 30) + d
    high = a + _rotate_right(b ^ _K3, 20) - c + len(data)
    return _hash_pair(low, high)


def _hash_up_to_64_bytes(data: bytes) -> int:
    def hash_half(a: int, offset: int) -> tuple[int, int]:
        _, second, third, z = unpack_from("<4Q", data, offset)
        b = _rotate_right(a + z, 52)
        c = _rotate_right(a, 37) + _rotate_right(a + second, 7)
        a += second + third
        return a + z, b + _rotate_right(a, 31) + c

    v = hash_half(_read_word(data, 0) + (len(data) + _read_word(data, -16)) * _K0, 0)
    w = hash_half(_read_word(data, 16) + _read_word(data, -32), -32)
    r = _mix_bits((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0)
    return _mix_bits(r * _K0 + v[1]) * _K2


def _hash_seeded_32_bytes(data: bytes, offset: int, a: int, b: int) -> tuple[int, int]:
    w, x, y, z = unpack_from("<4Q", data, offset)
    a += w
    b = _rotate_right(b + a + z, 21) + _rotate_right(a + x + y, 44)
    return (a + x + y + z) & _MASK, (b + a) & _MASK


def _hash_blocks(data: bytes) -> int:
    length = len(data)
    y = _read_word(data, -16) ^ _K1
    v = _hash_seeded_32_bytes(data, -64, length, y)
    w = _hash_seeded_32_bytes(data, -32, length * _K1, _K0)
    z = (_read_word(data, -56) ^ _K0) + _mix_bits(v[1]) * _K1
    x = _rotate_right(z + _read_word(data, 0), 39) * _K1
    y = _rotate_right(y, 33) * _K1
    for offset in range(0, length - _BLOCK_BYTES, _BLOCK_BYTES):
        x = _rotate_right(x + y + v[0] + _read_word(data, offset + 16), 37) * _K1 ^ w[1]
        y = _rotate_right(y + v[1] + _read_word(data, offset + 48), 42) * _K1 ^ v[0]
        z = _rotate_right(z ^ w[0], 33)
        v = _hash_seeded_32_bytes(data, offset, v[1] * _K1, x + w[0])
        w = _hash_seeded_32_bytes(data, offset + 32, z + w[1], y)
        x, z = z, x
    return _hash_pair(_hash_pair(v[0], w[0]) + _mix_bits(y) * _K1 + z, _hash_pair(v[1], w[1]) + x)
