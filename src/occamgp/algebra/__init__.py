"""The algebra of GPs at given hyperparameters and sizes. It makes no choices.

Notation: K is the kernel matrix, S the diagonal matrix of noise variances, Kh = K + S, and the
evidence is -(N log 2 pi + y'Kh^-1 y + logdet Kh) / 2. The last two terms are called `quadratic`
and `logdet`; bounds on the evidence come from bounds on each.
"""
