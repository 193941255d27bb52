"""Tests of the display names in reports."""

from hypothesis import given
from hypothesis import strategies as st

from prefsmith.core.reports.names import abbreviate_names, shorten_paths

NAME_PARTS = st.sampled_from(["a", "b", "/", "…", "prefix-" * 5])


@given(st.sets(st.lists(NAME_PARTS, max_size=5).map("".join), max_size=8))
def test_distinct_names_have_distinct_display_names(names):
    for shorten in (abbreviate_names, shorten_paths):
        assert len(set(shorten(names).values())) == len(names)


def test_only_absolute_paths_lose_their_common_parent():
    names = ["/runs/a/model", "/runs/b/model", "org/model", "http://127.0.0.1:8000/v1"]
    assert list(shorten_paths(names).values()) == ["a/model", "b/model", *names[2:]]
