"""The choice of a GP and of its inference. `driver` is the whole fit; the rest are its steps.

Every choice goes by evidence gained and work counted, so a seed repeats; only a time limit reads
the clock. The thresholds are those of `occamgp.policy`.
"""
