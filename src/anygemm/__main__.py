"""`python -m anygemm`."""

from anygemm.cli import main

if __name__ == "__main__":
    main()
