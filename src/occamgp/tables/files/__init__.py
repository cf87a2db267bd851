"""Text, workbook and Parquet files as tables of cells, and back."""

from occamgp.tables.files.opening import read_file
from occamgp.tables.files.writing import check_fits, render

__all__ = ["check_fits", "read_file", "render"]
