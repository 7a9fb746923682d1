"""The gateway's logger, which is silent until the program that runs it sets up logging."""

import logging

log = logging.getLogger("enginesmith.gateway")
log.addHandler(logging.NullHandler())
