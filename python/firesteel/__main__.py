"""The `firesteel` command line, with its subcommands `run`, `report`, `inspect` and `doctor`."""

import argparse
import runpy
import sys
from pathlib import Path

import firesteel


def run(arguments: argparse.Namespace) -> None:
    firesteel.install()
    sys.argv = [arguments.program, *arguments.args]
    if arguments.module:
        sys.path[0] = str(Path.cwd())
        runpy.run_module(arguments.program, run_name="__main__", alter_sys=True)
    elif not Path(arguments.program).exists():
        sys.exit(f"firesteel run: there is no file {arguments.program}")
    else:
        sys.path[0] = str(Path(arguments.program).resolve().parent)
        runpy.run_path(arguments.program, run_name="__main__")


def report(arguments: argparse.Namespace) -> None:
    from firesteel._report import render

    try:
        arguments.output.write_text(render(arguments.folder), encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"firesteel report: {error}")


def inspect(arguments: argparse.Namespace) -> None:
    try:
        print(firesteel.load(arguments.file), end="")
    except (OSError, ValueError, MemoryError) as error:
        sys.exit(f"firesteel inspect: {error}")


def doctor(arguments: argparse.Namespace) -> None:
    from firesteel._doctor import findings

    for name, finding in findings().items():
        print(f"{name:18}{finding}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="firesteel", description=firesteel.__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("run", help="run a program with torch.compile routed to Firesteel")
    command.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    command.add_argument("program")
    command.add_argument("args", nargs=argparse.REMAINDER)
    command.set_defaults(action=run)

    command = commands.add_parser("report", help="make a page from a folder that FIRESTEEL_TRACE named")
    command.add_argument("folder", type=Path)
    command.add_argument("-o", "--output", type=Path, default="report.html")
    command.set_defaults(action=report)

    command = commands.add_parser("inspect", help="show the signature, operators and sizes of an exported model")
    command.add_argument("file", type=Path)
    command.set_defaults(action=inspect)

    commands.add_parser("doctor", help="show versions and what is available").set_defaults(action=doctor)

    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
