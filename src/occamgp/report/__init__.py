"""A fitted model shown: its pictures, its report and its display in a notebook."""
