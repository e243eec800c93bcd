"""Takes a call from its arguments to its result: read the trees, find or make the plan, agree, and run."""

from distcomm.runtime.helpers import lend_helpers

lend_helpers()
