"""`python -m lahar`."""

from lahar._cli import main

main()
