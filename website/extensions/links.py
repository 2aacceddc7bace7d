"""Link each public name that a page writes as code to its entry in the reference."""

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

from website.reference import documented_names

_NO_LINKS_INSIDE = (nodes.reference, nodes.title, nodes.rubric, addnodes.pending_xref)


def _link_names(app: Sphinx, page: nodes.document) -> None:
    targets = {name: name for name in documented_names()}
    # In a lesson, a bare `quantise` or `MasterWeights` is the reader's own.
    if not app.env.docname.startswith("notebooks/"):
        for name, value in documented_names().items():
            targets[name.removeprefix("ampcourse.")] = name
            if isinstance(value, type):
                targets.setdefault(value.__name__, name)
    for code in list(page.findall(nodes.literal)):
        target = targets.get(code.astext().removesuffix("()"))
        if target and not _is_inside(code, _NO_LINKS_INSIDE):
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
            link += code.deepcopy()
            code.parent.replace(code, link)


def _is_inside(node: nodes.Node, kinds: tuple[type, ...]) -> bool:
    return isinstance(node, kinds) or (node.parent is not None and _is_inside(node.parent, kinds))


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", _link_names)
