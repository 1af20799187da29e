import pytest

from flashevolve.rows.variables import fill, variables_in


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Help {customer} with {{ order id }}, {customer}.", ["customer", "order id"]),
        ("{名前} owes ${amount} on order_{id}", ["名前", "amount", "id"]),
        ('Reply as {"name": "{customer}", "tags": {"a": 1}} or {}', ["customer"]),
        ('{{"label": "x"}} {0} {a, b} { spaced } {x: 1}', []),
        (r"End with \boxed{answer}, as in \frac{a}{b} or x^{n} + a_{i}.", []),
        ("Like print(f\"Hi {name}\") or import {useState} from 'react'", []),
        ("```python\nseen = {item}\n{{code}}\n```\n```\n{document}\n```", ["code", "document"]),
    ],
)
def test_variables_are_told_from_other_braces(text, names):
    assert variables_in(text) == names


def test_values_are_filled_once_and_other_braces_stay():
    text = r'{a} {{ b }} {c} \boxed{a} {"k": 1}'
    assert fill(text, {"a": "{b}", "b": r"\1"}) == r'{b} \1 {c} \boxed{a} {"k": 1}'
