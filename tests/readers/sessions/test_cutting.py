import json
import tempfile
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rampup import InputError
from rampup.readers.logs.roles import LogOptions
from rampup.readers.sessions.cutting import SessionOptions, prepare_sessions

REES46 = """event_time,event_type,product_id,category_id,category_code,brand,price,user_id,user_session
2019-10-01 23:59:00 UTC,view,70,2103807459595387724,,acme,35.79,5,a
2019-10-01 10:00:00 UTC,view,80,2103807459595387725,a.b,,n/a,6,b
2019-10-02 00:01:00 UTC,view,80,2103807459595387725,a.b,,33.2,5,a
2019-10-01 10:01:00 UTC,cart,80,2103807459595387725,a.b,,33.2,6,b
2019-10-01 10:02:00 UTC,view,90,2103807459595387724,,zeta,1.5,,b
2019-10-01 12:00:00 UTC,view,70,2103807459595387724,,acme,35.79,6,c
"""


def sessions_by_day(folder):
    ids = dict(zip(*pq.read_table(folder / "_items.parquet").to_pydict().values(), strict=True))
    days = sorted(path for path in folder.iterdir() if path.is_dir())
    rows = {day.name: pq.read_table(day)["item_id-list"].to_pylist() for day in days}
    return {day: sorted([ids[item] for item in row] for row in found) for day, found in rows.items()}


def test_a_rees46_log_becomes_days_with_side_features_and_each_click_is_accounted_for(tmp_path, quick_command):
    (tmp_path / "log.csv").write_text(REES46)
    found = json.loads(quick_command("data", "prepare", "log.csv", "--sessions", "--out", "days", "--json").stdout)
    assert sessions_by_day(tmp_path / "days") == {"2019-10-01": [["80", "90"]], "2019-10-02": [["70", "80"]]}
    assert found["filtered"] == {"repeat of the click before": 1, "in a session of under 2 items": 1}
    assert found["clicks"] == 4
    assert found["log"]["not_numbers"] == {"price": 1}
    (row,) = pq.read_table(tmp_path / "days/2019-10-02").to_pylist()
    assert row["category_id-list"] == [1, 2]
    assert row["brand-list"] == [1, 3]
    assert row["price-list"] == pytest.approx([35.79, 33.2])
    assert json.loads(quick_command("data", "inspect", "days", "--json").stdout)["rows"] == 2


def test_yoochoose_as_published_has_no_header(tmp_path):
    lines = [f"1,2014-04-07T10:5{n}:09.277Z,21453650{n},{category}" for n, category in enumerate("0S0")]
    (path := tmp_path / "yoochoose-clicks.dat").write_text("\n".join(lines))
    (row,) = pq.read_table(prepare_sessions([path], LogOptions(), SessionOptions()) / "2014-04-07").to_pylist()
    assert list(row.values()) == [0, [1, 2, 3], [1, 2, 1]]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from("uv"), st.sampled_from("abc"), st.integers(0, 60)), max_size=40))
def test_cutting_by_gaps_matches_a_plain_loop(clicks):
    clicks = [(user, item, 1_700_000_000 + 3600 * hour) for user, item, hour in [("w", "a", 0), ("w", "b", 3), *clicks]]
    sessions, last = [], (None, 0)
    for user, item, time in sorted(clicks, key=lambda click: click[::2]):
        if user != last[0] or time - last[1] > 3 * 3600:
            sessions.append([])
        sessions[-1].append((item, time))
        last = user, time
    expected = {}
    for session in sessions:
        if len(items := [item for item, _ in groupby(item for item, _ in session)]) >= 2:
            expected.setdefault(f"{datetime.fromtimestamp(session[-1][1], UTC):%F}", []).append(items[-4:])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "log.csv")).write_text(
            "user,item,time\n" + "".join(f"{u},{i},{t}\n" for u, i, t in clicks)
        )
        found = prepare_sessions([path], LogOptions(), SessionOptions(session_gap="3h", max_length=4))
    assert sessions_by_day(found) == {day: sorted(each) for day, each in expected.items()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item\n1,2\n1,3\n", "has no times"),
        ("user,item,time\n1,2,5\n1,3,9000\n", "gaps over 30m, no session has 2"),
    ],
)
def test_a_log_that_gives_no_sessions_says_why(tmp_path, content, message):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        prepare_sessions([tmp_path / "log.csv"], LogOptions(), SessionOptions())
