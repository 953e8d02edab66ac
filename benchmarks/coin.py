"""A reward that teaches nothing, so that lengths stay alike and hardly any group is skipped."""

import zlib


def coin(response: str, row: object) -> float:
    return float(zlib.crc32(response.encode()) & 1)
