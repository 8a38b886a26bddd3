import datetime as dt

import pandas as pd
import pytest
import pytz
from dateutil import tz

from tests.archive.test_archive_format import read_value, write_members
from unifiedig._archive import write_archive

#: Daylight saving time ends in these hours, so that one wall time occurs twice.
INSTANTS = pd.date_range("2024-10-27", periods=3, freq="h", tz="UTC")
ZONES = [
    tz.gettz("Europe/Paris"),
    tz.UTC,
    tz.tzoffset(None, -5400),
    tz.tzoffset("CET", 3600),
    pytz.timezone("Europe/Paris"),
    pytz.timezone("Etc/GMT+3"),
    pytz.UTC,
    pytz.FixedOffset(-90),
]


@pytest.mark.parametrize("zone", ZONES, ids=repr)
def test_zone_keeps_its_library_and_offsets(zone, tmp_path):
    index = INSTANTS.tz_convert(zone)
    scalars = [*index, *index.to_pydatetime()]
    write_archive(tmp_path / "file", "value", [index, scalars])
    loaded_index, loaded_scalars = read_value(tmp_path / "file")

    pd.testing.assert_index_equal(loaded_index, index)
    for actual, expected in zip(loaded_scalars, scalars, strict=True):
        assert actual.isoformat() == expected.isoformat()
        assert actual.tzinfo == expected.tzinfo


def test_zone_of_the_machine_is_rejected(tmp_path):
    with pytest.raises(TypeError, match=r"tzlocal is not supported.*ZoneInfo"):
        write_archive(tmp_path / "file", "value", dt.datetime(2024, 1, 1, tzinfo=tz.tzlocal()))


@pytest.mark.parametrize("tag", ["time_zone", "dateutil_zone", "pytz_zone"])
def test_path_is_not_a_zone_name(tag, tmp_path):
    write_members(tmp_path / "file", {tag: [str(tmp_path / "file")]})
    with pytest.raises(ValueError, match="damaged"):
        read_value(tmp_path / "file")
