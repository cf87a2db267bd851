"""GPs that are averaged over transformations of their inputs, with the ranges set by the evidence.

van der Wilk, Bauer, John and Hensman (2018), Learning Invariances using the Marginal Likelihood.
"""
