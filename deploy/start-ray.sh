#!/bin/sh
# `ray start`, with nothing sent to Ray's maker. It takes the same options.
set -eu

export RAY_USAGE_STATS_ENABLED=0
# With reporting off, Ray still sends one report to say so. This is no URL, so that one goes nowhere.
export RAY_USAGE_STATS_REPORT_URL=nowhere
# Without this file, Ray asks the clouds' metadata addresses where it runs.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

exec ray start "$@"
