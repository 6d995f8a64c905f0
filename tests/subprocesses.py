"""Running a few lines of Python in a new process."""

import os
import subprocess
import sys
import textwrap


def start(*code, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, code))]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out, errors


def run(*code, **variables):
    return finish(start(*code, **variables))
