"""The parts of `lift_study.py`. Each source of data makes a `Log`; the rest sees only that."""
