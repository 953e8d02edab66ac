"""A script for SGLang's interpreter: try flags on its own parser.

It reads a JSON map from each flag to its words, and writes one from each flag to what the parser makes of it.
"""

import argparse
import json
import sys
from typing import NoReturn

from sglang.srt.server_args import ServerArgs


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def judge(parser: argparse.ArgumentParser, flag: str, words: list[str]) -> dict[str, str]:
    action = parser._option_string_actions.get(flag)
    if action is None:
        return {"fault": "SGLang has no such flag"}
    if not words and action.nargs != 0:
        return {"fault": "it takes a value, not true or false. In YAML, put off and no in quotes"}
    try:
        _, spare = parser.parse_known_args([*words, "--model-path=x"])
    except argparse.ArgumentError as error:
        return {"fault": error.message.rstrip(".")}
    return {"fault": "it takes one value, not a list"} if spare else {"setting": action.dest}


if __name__ == "__main__":
    sglang_parser = Parser(exit_on_error=False)
    ServerArgs.add_cli_args(sglang_parser)
    verdicts = {flag: judge(sglang_parser, flag, words) for flag, words in json.load(sys.stdin).items()}
    print(f"\n{json.dumps(verdicts)}")
