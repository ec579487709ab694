"""`milane conformance`, on Web Platform Tests."""

import json


def test_flags_pick_cases_and_keep_their_graphs(milane, shared, tmp_path):
    page, graphs = tmp_path / "status.html", tmp_path / "graphs"
    picks = ["--filter", "relu float32", "--skip", "5D", "--also", "coreml-sim"]
    result = milane(
        "conformance",
        shared / "wpt/relu.json",
        *picks,
        "--device",
        "cpu",
        "--report",
        page,
        "--keep",
        graphs,
    )
    assert result["passed"] > 0 and result["skipped"] > 0
    assert (result["failed"], result["on_device"]) == (0, 0)
    [simulated] = result["other_devices"]
    assert simulated["simulated"] and simulated["on_device"] > 0
    assert "<th>coreml-sim (simulated)" in page.read_text()
    assert len(list(graphs.iterdir())) == result["passed"] + result["skipped"]


def test_a_wrong_result_fails_the_command(milane, shared, tmp_path):
    case = json.loads((shared / "wpt/neg.json").read_text())[0]
    case["operators"][0]["name"] = "identity"
    (tmp_path / "wrong.json").write_text(json.dumps([case]))
    done = milane.run("conformance", tmp_path, "--device", "cpu", "--json")
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 1)
    assert "missing" in milane.error("conformance", tmp_path / "missing")
