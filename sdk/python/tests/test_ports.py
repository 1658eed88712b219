"""The addresses that a Port gives."""

from wsfs.models import Port


def test_a_name_under_localhost_is_reached_without_the_resolver() -> None:
    url = "http://PORT-ab.localhost:5555/?snapd_token=PORT"
    port = Port(0, "PORT-ab.localhost", 5555, False, False, url, "PORT", "snapd_token=PORT", None).at(80)
    assert (port.url, port.base_url) == ("http://80-ab.localhost:5555/?snapd_token=PORT", "http://localhost:5555")
    assert port.headers == {"Host": "80-ab.localhost:5555", "Snapd-Token": "PORT"}
    public = Port(80, "80-ab.preview.test", 443, True, True, "https://80-ab.preview.test/", "", "", None)
    assert (public.base_url, public.headers) == ("https://80-ab.preview.test", {"Host": "80-ab.preview.test"})
