"""The image's health check: exits 0 if the daemon answers at FLODL_STATUS, and else 1."""

import http.client  # unlike urllib, it ignores the proxy that Docker may set for a container
import os
import sys

address = os.environ["FLODL_STATUS"]
try:
    connection = http.client.HTTPConnection(address, timeout=4)
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"No answer at {address}: {error}")
if status != http.client.OK:
    sys.exit(f"{address} answered {status}.")
