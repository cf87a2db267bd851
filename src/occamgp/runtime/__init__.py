"""What a fit runs with: its budget, progress, threads, ranks, memory and checkpoint."""
