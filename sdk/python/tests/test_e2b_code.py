"""E2B's published code interpreter, against a real daemon. Package repl tests each language's side on the host."""

import base64

import pytest
from e2b import SandboxException

PATIENT = {"timeout": 900, "request_timeout": 900}


def test_cells_in_contexts(e2b_sandbox):
    def run(code, **options):
        return e2b_sandbox.run_code(code, **PATIENT, **options)

    first = run("x = 6\nprint('a\\x85é')\n!echo $GREETING $MORE $PWD >&2\n[x * 7]", envs={"MORE": "there"})
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("a\x85é\n", "hello there /home/user\n")
    assert (first.text, first.results[0].json, first.error, first.execution_count) == ("[42]", [42], None, 1)

    # It is larger than the guest's buffer.
    assert run("display({'image/png': 'A' * 1_500_000}, raw=True)").results[0].png == "A" * 1_500_000

    def hang_up(_):
        raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        run("import time; print('asleep'); time.sleep(900)", on_stdout=hang_up)
    error = run("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")

    shell = e2b_sandbox.create_code_context("/root", "bash", request_timeout=900)
    assert e2b_sandbox.list_code_contexts()[-1] == shell
    assert "".join(run("pwd", context=shell).logs.stdout) == "/root\n"
    e2b_sandbox.remove_code_context(shell)
    with pytest.raises(SandboxException, match="cobol"):
        run("", language="cobol")


@pytest.mark.long
def test_a_plot_and_typescript(e2b_sandbox):
    context = e2b_sandbox.create_code_context(request_timeout=900)
    code = "import matplotlib.pyplot as plt\nplt.bar(['a'], [3])\nplt.show()"
    [plot] = e2b_sandbox.run_code(code, context=context, **PATIENT).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in plot.chart.elements] == [("a", 3)]
    e2b_sandbox.remove_code_context(context)

    code = "import { sep } from 'path'\nconst text: string = await Promise.resolve(sep)\ntext"
    assert e2b_sandbox.run_code(code, language="ts", **PATIENT).text == "/"
    e2b_sandbox.remove_code_context("default-typescript")
