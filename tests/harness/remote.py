"""A rank in a process of its own, which a test drives with lines of Python."""

import json
import sys

from tests.harness.forkserver import NO_TORCH
from tests.harness.processes import PATIENCE_S, Process

_INTERPRETER = """
import ast, json, os, signal, sys
import numpy as np
import flodl_py

scope = dict(np=np, os=os, signal=signal, flodl_py=flodl_py)
for line in sys.stdin:
    *statements, last = ast.parse(json.loads(line)).body
    if not isinstance(last, ast.Expr):
        statements, last = [*statements, last], ast.parse("None").body[0]
    try:
        exec(compile(ast.Module(statements, []), "<test>", "exec"), scope)
        reply = {"value": eval(compile(ast.Expression(last.value), "<test>", "eval"), scope)}
    except BaseException as error:
        reply = {"error": type(error).__name__, "text": str(error)}
    plain = lambda value: value.tolist() if hasattr(value, "tolist") else repr(value)
    sys.stdout.write(json.dumps({"event": "reply"} | reply, default=plain) + "\\n")
    sys.stdout.flush()
"""


class RemoteError(Exception):
    pass


class Remote(Process):
    def __init__(self, env, prefix=(), server=NO_TORCH):
        super().__init__([*prefix, sys.executable, "-c", _INTERPRETER], env, server)
        self._replies = 0
        self.patience_s = PATIENCE_S

    def begin(self, code):
        self.stdin.write(json.dumps(code) + "\n")
        self.stdin.flush()

    def finish(self):
        """The value of the last expression of the oldest code that is still unanswered."""
        self._replies += 1
        reply = self.wait_for("reply", self._replies, self.patience_s)
        if "error" in reply:
            raise RemoteError(f"{reply['error']}: {reply['text']}")
        return reply["value"]

    def do(self, code):
        self.begin(code)
        return self.finish()


def everywhere(remotes, code):
    for remote in remotes:
        remote.begin(code)
    return [remote.finish() for remote in remotes]
