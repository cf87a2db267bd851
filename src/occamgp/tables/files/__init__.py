"""Text, workbook and Parquet files as tables of cells, and back."""

from occamgp.tables.files.opening import lazy_file, read_file, read_pieces
from occamgp.tables.files.writing import SHEET, check_fits, write_pieces

__all__ = ["SHEET", "check_fits", "lazy_file", "read_file", "read_pieces", "write_pieces"]
