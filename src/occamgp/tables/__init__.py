"""Files, frames and arrays in, float64 arrays out. Only `arrays` imports torch."""
