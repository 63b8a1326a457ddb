"""Turns a rank's errors into values, so that one job can answer many tests."""

import traceback


def failure(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__, str(error)
    return None


def attempt(case, *arguments):
    try:
        return case(*arguments)
    except Exception:
        return traceback.format_exc()
