"""For NIXL 0.10.1, whose back ends have four more virtual functions than later ones."""

from test_loading import refusal


def test_it_is_refused_by_name():
    assert "this is NIXL 0.10.1," in refusal()
