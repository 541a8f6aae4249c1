"""What a notebook shows of a proposal."""

from collections.abc import Mapping

import jinja2

import relflow as rf

# The classes keep a notebook from reading the text between two dollar signs as a formula.
_TABLES = jinja2.Template(
    """<div class="tex2jax_ignore mathjax_ignore">
{% for heads, rows in tables if rows %}<table>
<thead><tr>{% for head in heads %}<th style="text-align:left">{{ head }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in rows %}
<tr>{% for cell in row %}<td style="text-align:left">{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table>
{% endfor %}</div>""",
    autoescape=True,
)


def as_html(
    schema: rf.Schema,
    reasons: Mapping[str, str],
    left_out: Mapping[str, str],
    settings: Mapping[str, str],
    remarks: Mapping[str, str],
) -> str:
    nodes = (node for node in schema.root.walk() if node is not schema.root)
    fields = [(node.address, node.type, reasons.get(node.address, "")) for node in nodes]
    tables = [
        (("Field", "Type", "Why"), fields),
        (("To check", "Why"), list(remarks.items())),
        (("Left out", "Why"), list(left_out.items())),
        (("Setting", "Value", "Why"), [(name, getattr(schema, name), why) for name, why in settings.items()]),
    ]
    return str(_TABLES.render(tables=tables))
