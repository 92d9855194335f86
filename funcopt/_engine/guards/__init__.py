"""Guards on the Python values that a chain's traced code reads, and the key of its traces."""

from funcopt._engine.guards.guarded import Guarded as Guarded
from funcopt._engine.guards.findings import Identity as Identity
from funcopt._engine.guards.walk import Walk as Walk
