"""The methods of inference. Each is an `Inference` in a file of its own, named in `methods`."""
