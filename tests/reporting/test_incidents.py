"""The lines of `incidents.jsonl`, which are a stored format."""

from engine.checkpoint.history.folders import own_records
from engine.reporting.incidents import BAD_SAMPLE, SPIKE, Incident, append_incident, read_incidents
from engine.storage.location import Location

TIME = "2026-01-02T03:04:05+00:00"


def test_lines_are_those_of_the_first_release_also_after_one_that_was_cut_short(tmp_path):
    spike = Incident(kind=SPIKE, iter=4, iters=[(3, 4)], value=1.5, cause="é", time=TIME)
    (tmp_path / "incidents.jsonl").write_text('{"kin')
    append_incident(tmp_path, spike)
    append_incident(tmp_path, Incident(kind=BAD_SAMPLE, iter=5, sample=7, cause="a\udcff.png", time=TIME))
    assert (tmp_path / "incidents.jsonl").read_bytes().decode().splitlines() == [
        '{"kin',
        '{"kind":"spike","iter":4,"iters":[[3,4]],"value":1.5,"cause":"é","time":"2026-01-02T03:04:05+00:00"}',
        r'{"kind":"bad_sample","iter":5,"sample":7,"cause":"a\\udcff.png","time":"2026-01-02T03:04:05+00:00"}',
    ]
    first, second = read_incidents(Location(str(tmp_path)))
    assert (first, second.sample) == (spike, 7)
    assert "incidents.jsonl" in own_records(tmp_path)
