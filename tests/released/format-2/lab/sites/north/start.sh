#!/bin/sh
# Runs this bundle until it is stopped. Set FEDSLIM if the command is not on PATH.
exec "${FEDSLIM:-fedslim}" lab start -- "$(dirname -- "$0")"
