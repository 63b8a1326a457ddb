"""What tests of the public API may do with aiocoll's private names. CONTRIBUTING.md has the rule.

A function that takes ``monkeypatch`` lasts until that is undone. In a rank's own process, where
nothing needs undoing, give it `FOR_GOOD`.
"""

from types import SimpleNamespace

FOR_GOOD = SimpleNamespace(setattr=setattr)
