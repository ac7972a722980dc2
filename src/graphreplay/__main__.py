"""The command line: `python -m graphreplay demo` and `python -m graphreplay doctor`."""

import argparse
import importlib.util
import sys

from graphreplay import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m graphreplay", description="CUDA graph capture and replay.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a small transformer eagerly and graphed, and compare the two")
    commands.add_parser("doctor", help="show the driver, the frameworks and the available features, with fixes")
    return doctor.main() if parser.parse_args().command == "doctor" else _demo()


def _demo() -> int:
    if importlib.util.find_spec("torch") is None:
        print("The demo needs PyTorch, which is not installed. Run: python -m pip install torch", file=sys.stderr)
        return 1

    from graphreplay import demo

    return demo.main()


if __name__ == "__main__":
    sys.exit(main())
