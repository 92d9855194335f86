"""The registry is complete, and the manual shows it."""

import inspect

import funcopt as fo
from tests.contract.support_table import PAGE, current_page
from tests.registry import Entry, entries


def test_every_public_stage_has_an_entry():
    public = {
        f"{prefix}{name}": value
        for prefix, module in (("", fo), ("contrib.", fo.contrib), ("privacy.", fo.privacy))
        for name, value in inspect.getmembers(module, inspect.isfunction)
        if value.__annotations__.get("return") is fo.GradientTransformation
    }
    covered = [public.get(entry.name.partition(":")[0]) for entry in entries()]
    assert len(public) > 80
    assert [name for name, value in public.items() if value not in covered] == ["lookahead"]


def test_lookahead_keeps_the_contract():
    """It has no entry, since its parameters are a pair."""
    entry = Entry("lookahead", lambda lib: lib.lookahead(lib.adam(0.05), 3, 0.3, reset_state=True))
    fo.testing.check_transform(
        entry.make(),
        fo.LookaheadParams.init_synced(entry.params()),
        grads=lambda p, step: fo.LookaheadParams(entry.grads(p.fast, step), dict.fromkeys(p.slow)),
        steps=7,
        skip=("compile", "fuse"),  # tests/shaped has these
    )


def test_the_support_table_is_current():
    remedy = "Run: python -m tests.contract.support_table"
    assert PAGE.read_text(encoding="utf-8") == current_page(), remedy
