"""A GP as a value, and the rows that it is a model of."""
