"""One small weight that is timed in a loop measures the cache, so the benchmarks take many in turn."""

import rotation


def test_timed_weights_are_distinct_copies_that_are_taken_in_turn(monkeypatch):
    monkeypatch.setattr(rotation, "ROTATED_BYTES", 1000)
    weights = [layer.keywords["weight"] for layer in rotation.float_layers.__wrapped__(8, 8)]
    assert sum({weight.data_ptr(): weight.nbytes for weight in weights}.values()) >= 1000
    seen = []
    run = rotation.in_turn([lambda _, number=number: seen.append(number) for number in range(3)], 2, None)
    for _ in range(3):
        run()
    assert seen == [1, 2, 0, 1, 2, 0]
