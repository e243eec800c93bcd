"""Makes a row of calls during which a signal handler raises, and checks how they end."""

import signal
import sys

import distcomm as dc

CALLS = 12
ERRORS = [ValueError, TypeError, RuntimeError, TimeoutError, KeyboardInterrupt]


def _calls_with_a_signal(call, seconds, start=0):
    """Gives the results of the calls that ended, and what stopped the rest."""
    results = []
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            for at in range(start, start + CALLS):
                results.append(call(at))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        return results, error
    return results, None


def interrupted_calls(call, draws, here):
    """The results of `call(0)`, `call(1)` and so on, and the group's fate: "in step", "lost", or None with no signal.

    The signal comes at a random time, on the ranks where `here` is true. The group must be closed afterwards.
    """
    raised, planned = [], draws.choice(ERRORS)("a signal")

    def handler(number, frame):
        raised.append(planned)
        raise planned

    signal.signal(signal.SIGALRM, handler)
    # Python itself drops an exception that is raised inside a finalizer.
    sys.unraisablehook = lambda details: details.exc_value in raised and raised.clear()
    results, error = _calls_with_a_signal(call, 10 ** draws.uniform(-5.5, -2.5) * here)
    fate = None
    if raised:
        assert error is planned, f"{planned!r} became {error!r}"
        # If the interrupted call did not take place, the first of these stands in for it.
        more, error = _calls_with_a_signal(call, 0, start=len(results))
        results += more
        fate = "lost" if error and not isinstance(error, dc.PeerError | dc.MismatchError) else "in step"
    assert error is None or type(error) in (dc.DistcommError, dc.PeerError, dc.MismatchError), repr(error)
    return results, fate
