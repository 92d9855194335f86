"""The registry is complete, and the manual shows it."""

import inspect

import funcopt as fo
from tests.registry import MECHANISMS, entries
from tests.testing.support_table import PAGE, current_page


def test_every_public_stage_has_an_entry():
    public = {
        f"{prefix}{name}": value
        for prefix, module in (("", fo), ("contrib.", fo.contrib), ("privacy.", fo.privacy))
        for name, value in inspect.getmembers(module, inspect.isfunction)
        if value.__annotations__.get("return") is fo.GradientTransformation
    }
    covered = [public.get(entry.name.partition(":")[0]) for entry in entries()]
    assert len(public) > 80
    assert [name for name, value in public.items() if value not in covered] == []


def test_each_mechanism_has_an_entry_of_its_own():
    assert len(set(MECHANISMS.values()) & {entry.name for entry in entries()}) == len(MECHANISMS)


def test_the_support_table_is_current():
    remedy = "Run: python -m tests.testing.support_table"
    assert PAGE.read_text(encoding="utf-8") == current_page(), remedy
