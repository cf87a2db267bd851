"""All policy: where to start, which kernel, method and sizes to use, and when to stop.

Every choice goes by evidence gained and work counted, so a seed repeats; only a time limit reads
the clock.
"""
