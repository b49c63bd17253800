import signal

import pytest

from jaxops.interrupts import uninterrupted


def test_an_interrupt_waits_for_the_end_of_the_outermost_block():
    # An earlier test's Ctrl-C may have left a block's handler in place, which removes itself when it is used.
    before, done = signal.default_int_handler, []
    signal.signal(signal.SIGINT, before)
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done
    assert signal.getsignal(signal.SIGINT) is before
