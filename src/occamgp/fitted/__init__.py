"""Fitted models, and what they can tell: predictions, samples, scores, error bars, summaries."""
