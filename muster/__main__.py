"""The `muster` program, and `python -m muster`."""

import signal


def main() -> None:
    # Until the command installs its own handler there is nothing to clean up, and Python's would print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from muster.cli.main import main as run

    run()


if __name__ == "__main__":
    main()
