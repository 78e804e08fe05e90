from benchmarks import traffic


def test_traffic_report_has_a_row_and_a_mean(capsys):
    traffic.report(["mlp_tp"])
    row, mean = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert row[0] == "mlp_tp"
    assert mean == ["geometric", "mean", *row[4:10]]


def test_ratios_are_to_the_same_annotations_then_to_the_variant_that_sends_least():
    plain = {"follow": traffic.Cost(8, 1, 1), "constrained": traffic.Cost(4, 2, 4)}
    result = traffic.Result(traffic.Cost(2, 1, 1), predicted_bytes=2, planning_seconds=0, plain=plain)
    assert (result.best, result.ratios) == ("constrained", [0.25, 1, 1, 0.5, 0.5, 0.25])
