"""The levels that all tests of a log share: how often each fails a clean one."""

#: A hint of a fault, which may widen an interval.
HINT = 0.05
#: A method's own premise. Several are tested on one log, and `auto` has other methods to fall back on.
LEVEL = 0.01
#: A test that every result must pass, or that comes on top of others.
STRICT = 1e-3
#: A sign beyond doubt, on which a costly step is taken.
CLEARLY = 1e-4
