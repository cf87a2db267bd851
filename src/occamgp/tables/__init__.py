"""Files and arrays in, checked float64 arrays out."""
