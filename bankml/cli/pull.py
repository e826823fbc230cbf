import argparse

from bankml.hub.importing import pull


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="OWNER/REPOSITORY[:FILE or QUANTISATION], a URL, ollama:NAME[:TAG], or a catalogue name",
    )
    parser.add_argument("--name", help="what to call it (default: from the source)")
    parser.add_argument("--sha256", metavar="HASH", help="of the file at a URL")
    parser.add_argument("--revision", help="a branch, tag or commit on Hugging Face (default: main)")


def run(arguments: argparse.Namespace) -> None:
    model = pull(arguments.source, arguments.name, sha256=arguments.sha256, revision=arguments.revision)
    print(f"{model.name}: {model.nbytes / 1e6:,.1f} MB, sha256 {model.sha256}")
