"""Raise KeyboardInterrupt at every line of the package that an action runs."""

import linecache
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from sweeps import one_in

import kvcache

PACKAGE = str(Path(kvcache.__file__).parent)


def _traced(action, state, on_line, within):
    def inside(frame, event, _):
        if event == "line":
            place = frame.f_code.co_filename, frame.f_lineno
            source = linecache.getline(*place).lstrip()
            # Python delivers no signal at a bare `try:`, nor between the end of a `with` block and
            # its __exit__, where that line is met again. A trace function could, and leak a lock.
            # Some releases of 3.12 and 3.13 also leak one if it raises at a jump within one line.
            jumped = sys.version_info >= (3, 12) and latest.get(id(frame)) == place
            latest[id(frame)] = place
            if not (source.startswith("try:") or (frame, place) in entered or jumped):
                on_line(place)
            if source.startswith("with "):
                entered.add((frame, place))
        elif event == "return":
            latest.pop(id(frame), None)
        return inside

    entered, latest, before = set(), {}, sys.gettrace()
    sys.settrace(lambda frame, *_: inside if frame.f_code.co_filename.startswith(within) else None)
    try:
        action(state)
    finally:
        sys.settrace(before)
        entered.clear()


def interrupt_everywhere(set_up, action, check, seen=None, within=PACKAGE, sample=1):
    """For each line, `action(set_up())` is interrupted there and then `check(state)` must pass.

    A line that runs many times is interrupted at its first and at its last. Lines in the set
    `seen` are skipped and the others added to it, for actions that differ only in part.
    `within` narrows the lines to some files. Outside a full run, one in `sample` points is tried.
    Returns the number of points.
    """
    action(set_up())  # Fills whatever is cached, so that later runs take the same lines.
    places = []
    _traced(action, set_up(), places.append, within)
    visits = defaultdict(list)
    for number, place in enumerate(places):
        visits[place].append(number)
    fresh = [place for place in visits if seen is None or place not in seen]
    moments = sorted({visits[place][i] for place in fresh for i in (0, -1)})
    if seen is not None:
        seen.update(fresh)

    for moment in one_in(sample, moments):
        state, count = set_up(), iter(range(sys.maxsize))

        def on_line(_, moment=moment, count=count):
            if next(count) == moment:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            _traced(action, state, on_line, within)
        try:
            check(state)
        except Exception as error:
            error.add_note("Interrupted at {}:{}".format(*places[moment]))
            raise
    return len(moments)
