import pytest

from jaxops.kernels.data.functions import Pacer


def share_on_threads(pacer, alone, together):
    chosen = []
    for _ in range(100):
        chosen.append(pacer.wants_threads())
        pacer.note(*((4, together) if chosen[-1] else (1, alone)))
    return sum(chosen) / len(chosen)


def test_a_pure_function_keeps_threads_only_while_they_pay():
    pacer = Pacer(pure=True)
    assert share_on_threads(pacer, alone=1e-5, together=5e-6) == 0
    assert share_on_threads(pacer, alone=2e-3, together=3e-3) < 0.1
    assert share_on_threads(pacer, alone=2e-3, together=1e-3) > 0.75


@pytest.mark.parametrize("seconds, share", [(2e-3, 1), (1e-5, 0.01)])
def test_a_function_with_effects_starts_on_threads_and_stays_there_if_slow(seconds, share):
    assert share_on_threads(Pacer(pure=False), seconds, seconds) == share
