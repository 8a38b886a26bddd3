"""Codecs for Python containers and for scalars other than NumPy's."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from unifiedig._archive.nodes import Codec
from unifiedig._archive.time_zones import STANDARD_ZONE_CODECS

_DATE_FIELDS = "year", "month", "day"
_TIME_FIELDS = "hour", "minute", "second", "microsecond", "tzinfo", "fold"


def _split_timestamp(value: pd.Timestamp) -> tuple[Any, ...]:
    return value.to_datetime64(), value.tz


def _build_timestamp(instant: np.datetime64, zone: dt.tzinfo | None) -> pd.Timestamp:
    value = pd.Timestamp(instant)
    return value if zone is None else value.tz_localize("UTC").tz_convert(zone)


SCALAR_CODECS = [
    Codec("tuple", (tuple,), tuple, lambda *items: items),
    Codec("dict", (dict,), lambda value: (list(value), list(value.values())), lambda *p: dict(zip(*p, strict=True))),
    Codec("set", (set,), tuple, lambda *items: set(items)),
    Codec("frozenset", (frozenset,), tuple, lambda *items: frozenset(items)),
    Codec("float", (float,), lambda value: (repr(value),), float),
    Codec("complex", (complex,), attrgetter("real", "imag"), complex),
    Codec("bytes", (bytes,), lambda value: (value.hex(),), bytes.fromhex),
    Codec("decimal", (Decimal,), lambda value: (str(value),), Decimal),
    Codec("fraction", (Fraction,), Fraction.as_integer_ratio, lambda top, bottom: Fraction(top, int(bottom))),
    Codec("uuid", (UUID,), lambda value: (str(value),), UUID),
    Codec("date", (dt.date,), attrgetter(*_DATE_FIELDS), dt.date),
    Codec("time", (dt.time,), attrgetter(*_TIME_FIELDS), lambda *fields: dt.time(*fields[:-1], fold=fields[-1])),
    Codec(
        "datetime",
        (dt.datetime,),
        attrgetter(*_DATE_FIELDS, *_TIME_FIELDS),
        lambda *fields: dt.datetime(*fields[:-1], fold=fields[-1]),
    ),
    Codec("timedelta", (dt.timedelta,), attrgetter("days", "seconds", "microseconds"), dt.timedelta),
    *STANDARD_ZONE_CODECS,
    Codec("na", (type(pd.NA),), lambda _: (), lambda: pd.NA),
    Codec("nat", (type(pd.NaT),), lambda _: (), lambda: pd.NaT),
    Codec("timestamp", (pd.Timestamp,), _split_timestamp, _build_timestamp),
    Codec("duration", (pd.Timedelta,), lambda value: (value.to_timedelta64(),), pd.Timedelta),
    Codec(
        "period",
        (pd.Period,),
        attrgetter("ordinal", "freqstr"),
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
    Codec("interval", (pd.Interval,), attrgetter("left", "right", "closed"), pd.Interval),
]
