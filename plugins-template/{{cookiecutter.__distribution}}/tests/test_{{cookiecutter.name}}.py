"""{{ cookiecutter.__class }} keeps the rules of every datatype."""

from hypothesis import strategies as st

from relflow.testing import Conformance


class Test{{ cookiecutter.__class }}(Conformance):
    datatype = "{{ cookiecutter.name }}"
{%- if cookiecutter.kind == "money" %}
    values = st.fixed_dictionaries({"amount": st.floats(-1e6, 1e6), "currency": st.text(max_size=3)})
{%- elif cookiecutter.kind == "scalar" %}
    values = st.floats(-1e6, 1e6)
{%- elif cookiecutter.kind == "vocabulary" %}
    values = st.text(max_size=8)
{%- else %}
    values = st.fixed_dictionaries({"x": st.floats(-1e6, 1e6), "y": st.floats(-1e6, 1e6)})
{%- endif %}
