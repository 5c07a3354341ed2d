from onnx2jax.cli import terminal

ROWS = [("node", "time"), ("/a/very/long/name/of/a/node", "1 s"), ("short", "10 ms")]


def test_a_pipe_gets_whole_lines():
    assert terminal.table(ROWS, figures_from=1)[1] == "  /a/very/long/name/of/a/node    1 s"


def test_a_narrow_terminal_loses_nothing(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "width_of", lambda stream: 30)
    assert terminal.table(ROWS, figures_from=1) == [
        "  node    time",
        "  /a/very/long/name/of/a/node",
        "           1 s",
        "  short  10 ms",
    ]
    terminal.note("error: this line is broken between --some-words")
    assert capsys.readouterr().err == "error: this line is broken\nbetween --some-words\n"
