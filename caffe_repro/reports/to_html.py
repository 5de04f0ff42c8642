"""One self-contained page, with no scripts and no outside resources."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from caffe_repro.errors import StrPath
from caffe_repro.files import write_text
from caffe_repro.reports.document import Document, cell_text

_environment = Environment(
    loader=PackageLoader("caffe_repro.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(cell=cell_text, kind=lambda block: type(block).__name__)


def write_html(document: Document, path: StrPath) -> None:
    write_text(path, _environment.get_template("page.html").render(document=document))
