"""A short form of tests/manual/chaos.py."""

import chaos


def test_no_request_is_lost_while_every_role_is_killed_and_stopped(tmp_path):
    report = chaos.run(chaos.Settings(requests=100, rounds=2, clients=8, interval=0.4, freeze=1), tmp_path)
    assert report["problems"] == [], f"the logs are in {tmp_path}"
    # The faults did strike running requests.
    assert report["migrations"] and report["resubmissions"], report
