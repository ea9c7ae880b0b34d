"""The real server and store, on the simulated back end. The argument is how many nodes it has room for."""

import sys
import time
from functools import partial

from skyhop.providers import registry
from skyhop.server import __main__ as server
from skyhop.server import app
from tests.simulation import cloud

outside = cloud.Server(cloud.quiet_cloud(time.time, int(sys.argv[1])))
registry.installed = lambda: {cloud.NAME: partial(cloud.Provider, outside)}
app.Dependencies = partial(app.Dependencies, connect=outside.connect)
sys.exit(server.main())
