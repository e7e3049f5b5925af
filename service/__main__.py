"""`python -m service` runs the `mcif` command. torchrun and the child processes of `mcif serve` use it."""

from service.cli.main import main

if __name__ == "__main__":
    main()
