from analysis_utils import wording


def test_numbers():
    assert [wording.percent(x) for x in (0.258, 0.0196, 0.998, 1e-5)] == [
        "26%",
        "2.0%",
        "99.8%",
        "under 0.1%",
    ]
    assert [wording.duration(x) for x in (0.004, 0.99999, 2.1e-4)] == [
        "4.00 ms",
        "1.00 s",
        "210 µs",
    ]


def test_lists():
    assert wording.ranges([8, 0, 1, 2, 3]) == "0-3, 8"
    assert wording.ranges(range(0, 20, 2), limit=2) == "0, 2 and 8 more"
    assert wording.listing("abcde", limit=3) == "a, b and 3 more"
