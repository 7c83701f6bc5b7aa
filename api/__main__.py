"""`python -m lahar`."""

from lahar._cli.commands import main

main()
