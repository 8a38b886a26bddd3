"""Codecs for the time zones of the standard library, dateutil and pytz. Each is restored in its own library."""

import datetime as dt
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

from unifiedig._archive.nodes import Codec


def _split_named_zone(zone: Any) -> tuple[str]:
    if getattr(zone, "key", None) is None:
        raise TypeError(f"the time zone {zone!r} has no IANA name")
    return (zone.key,)


def _build_dateutil_zone(name: str) -> Any:
    # `gettz` would open any path, whereas `ZoneInfo` accepts only the names in the time zone database.
    return import_module("dateutil.tz").gettz(ZoneInfo(name).key)


def _split_pytz_zone(zone: Any) -> tuple[Any, ...]:
    """Return the arguments of pytz's `unpickler`: the name and, if the offset varies, the one that `zone` has."""
    arguments: tuple[Any, ...] = zone.__reduce__()[1]
    return arguments or (zone.zone,)


STANDARD_ZONE_CODECS = [
    Codec("utc_offset", (dt.timezone,), lambda zone: (zone.utcoffset(None),), dt.timezone),
    Codec("time_zone", (ZoneInfo,), _split_named_zone, ZoneInfo),
]
#: By package and class name.
OPTIONAL_ZONE_CODECS = {
    ("dateutil", "tzfile"): Codec("dateutil_zone", (), _split_named_zone, _build_dateutil_zone),
    ("dateutil", "tzutc"): Codec("dateutil_utc", (), lambda _: (), lambda: import_module("dateutil.tz").UTC),
    ("dateutil", "tzoffset"): Codec(
        "dateutil_offset",
        (),
        lambda zone: (zone.tzname(None), zone.utcoffset(None)),
        lambda name, offset: import_module("dateutil.tz").tzoffset(name, offset),
    ),
    ("pytz", "BaseTzInfo"): Codec(
        "pytz_zone", (), _split_pytz_zone, lambda *fields: import_module("pytz.tzinfo").unpickler(*fields)
    ),
    ("pytz", "_FixedOffset"): Codec(
        "pytz_offset",
        (),
        lambda zone: (zone.utcoffset(None) // dt.timedelta(minutes=1),),
        lambda minutes: import_module("pytz").FixedOffset(minutes),
    ),
}
