"""`python -m tsubu_runtime` is `tsubu-run`."""

from tsubu_runtime.cli import main

main()
