"""What a fitted model can tell: predictions, gradients, samples, scores and error bars."""
