"""`milane doctor`, on the simulators."""

import json
import sys

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MILANE_CACHE", str(tmp_path))
    return tmp_path


def failures(report):
    return {it["probe"]: it["failure"] for it in report["ane"]["findings"] if it["failure"]}


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Apple's devices")
def test_missing_devices_come_with_their_reasons(milane):
    report = milane("doctor")
    reasons = {it["device"]: it["unavailable"] for it in report["devices"]}
    assert "macOS" in reasons.pop("coreml") and "Apple silicon" in reasons.pop("ane")
    assert reasons == {"cpu": None, "coreml-sim": None, "ane-sim": None}
    assert {it["device"] for it in report["auto"]} == {"cpu"}
    assert "Apple silicon" in milane.error("doctor", "--device", "ane")


def test_probes_find_what_a_chip_lacks_and_are_stored(milane, cache, monkeypatch):
    monkeypatch.setenv("MILANE_SIM", "no-concat")
    report = milane("doctor", "--device", "ane-sim", "--chip", "m3")
    assert {"concat_channels", "overflow_is_infinite", "long_axes"} <= failures(report).keys()
    assert "separate_inputs" in report["ane"]["capabilities"]["features"]
    (stored,) = (cache / "probes").iterdir()
    assert json.loads(stored.read_text())["report"]["findings"] == report["ane"]["findings"]


def test_an_engine_with_wrong_results_fails_on_both_routes(milane, cache, monkeypatch):
    monkeypatch.setenv("MILANE_SIM", "wrong-result")
    done = milane.run("doctor", "--device", "ane-sim")
    assert done.returncode == 1 and "(simulated)" in done.stdout
    assert "gave up the in-memory route" in done.stdout and "blob_constant" in done.stderr
    assert not (cache / "probes").exists()


def test_core_ml_is_compared_op_by_op_and_a_wrong_op_is_named(milane, monkeypatch):
    monkeypatch.setenv("MILANE_SIM", "wrong-result@1")
    done = milane.run("doctor", "--device", "coreml-sim", "--json")
    trials = json.loads(done.stdout)["coreml"]["trials"]
    assert len({it["op"] for it in trials}) > 85
    wrong = [(it["op"], it["units"]) for it in trials if it["failure"]]
    assert wrong == [("tan", "cpu"), ("tan", "gpu"), ("tan", "ane")] and done.returncode == 1
