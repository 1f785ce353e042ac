"""`python -m jaxcam` is the `jaxcam` command."""

from jaxcam.cli.main import main

raise SystemExit(main())
