"""Sphinx's settings. Nothing is executed or fetched while the site is built."""

project = html_title = "ampcourse"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.githubpages",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_design",
    "website.extensions.boxes",
    "website.extensions.docstrings",
    "website.extensions.formulas",
    "website.extensions.links",
]
exclude_patterns = ["downloads"]
default_role = "code"
smartquotes = False  # Error messages and hints have to keep their quotes and dashes.

nb_execution_mode = "off"
myst_enable_extensions = ["colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3
highlight_language = "text"  # A block with no language is a command or a report.

autodoc_member_order = "bysource"
autodoc_mock_imports = ["transformers", "lightning"]
autodoc_preserve_defaults = True
autosummary_generate = False
napoleon_use_ivar = True
python_maximum_signature_line_length = 90
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

# Of a block with prompts, only the commands are copied. A diff would not run as it stands.
copybutton_prompt_text = r">>> |\.\.\. |\$ "
copybutton_prompt_is_regexp = True
copybutton_selector = "div:not(.highlight-diff, .output) > div.highlight > pre"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": False,
    "use_fullscreen_button": False,
    "navbar_persistent": [],
    "footer_content_items": [],
    "search_as_you_type": True,
}
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_js_files = [(name, {"defer": "defer"}) for name in ("narrow.js", "search.js")]
html_use_index = False
html_copy_source = False
html_show_copyright = False
