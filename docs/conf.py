"""The documentation site, which `make docs` builds."""

from occamgp import __version__

project, release = "occamgp", __version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["examples", "generated"]
default_role, smartquotes = "code", False

html_theme, html_title, html_show_copyright = "furo", f"occamgp {release}", False

myst_heading_anchors = 3
myst_enable_extensions = ["deflist"]

autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_mock_imports = ["botorch", "gpytorch", "linear_operator", "optuna"]
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # without which the underscore of kernel_ is lost
napoleon_use_param = False

sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "capture_repr": (),
    "show_signature": False,
    "write_computation_times": False,
}
