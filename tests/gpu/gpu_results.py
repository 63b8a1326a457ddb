"""The file of results, by which a run goes on where the last one stopped."""

import json

PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"


class Results:
    """``setup`` stands for the code and the machine. A verdict holds only for its own."""

    def __init__(self, path, setup, about):
        self._path, self._setup, self._about = path, setup, about
        self._cases = json.loads(path.read_text())["cases"] if path.exists() else {}

    def verdict(self, name):
        case = self._cases.get(name)
        return case["verdict"] if case and case["setup"] == self._setup else None

    def still_to_run(self, names):
        """First what a change may have mended, and last what has failed with no change since."""

        def place(name):
            if name not in self._cases:
                return 1
            if self.verdict(name) == FAILED:
                return 3
            return 0 if self._cases[name]["verdict"] == FAILED else 2

        return sorted((name for name in names if self.verdict(name) in (None, FAILED)), key=place)

    def write(self, name, verdict, seconds, detail):
        case = {"verdict": verdict, "seconds": seconds, "detail": detail, "setup": self._setup}
        self._cases[name] = case
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps({**self._about, "cases": self._cases}, indent=2, default=str))
        draft.replace(self._path)
