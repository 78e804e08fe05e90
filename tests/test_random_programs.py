"""Any program, under any annotations, equals one device. `make fuzz` runs many more."""

from hypothesis import given, seed, settings
from random_programs import SETTINGS, check, programs


@seed(0)
@settings(SETTINGS, max_examples=60)
@given(programs())
def test_random_program_equals_one_device(program):
    check(program)
