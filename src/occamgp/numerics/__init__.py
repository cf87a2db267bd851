"""Dense, sparse and iterative linear algebra that knows nothing of kernels."""
