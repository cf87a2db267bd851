"""Policy for the variational bounds: batches, inducing points, kernels, and when to stop."""
