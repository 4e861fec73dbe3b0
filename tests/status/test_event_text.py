import ast
from pathlib import Path

from flodl_py._controller import event_text

LEVELS = {"info", "warning", "error"}


def logged_events():
    """Each by name, with its fields. What goes to a logger of its own never reaches the status."""
    for path in Path(event_text.__file__).parent.glob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if not isinstance(call, ast.Call) or "get_logger" in (name := ast.unparse(call.func)):
                continue
            words = [name.rpartition(".")[2]]
            words += [each.value for each in call.args if isinstance(each, ast.Constant)]
            match words:
                case ["log" | "Log", level, event] | [level, event] if level in LEVELS:
                    yield event, [keyword.arg for keyword in call.keywords]


def test_every_event_of_the_controller_has_a_sentence_that_its_fields_fill():
    events = list(logged_events())
    assert {"rank is stopped", "waiting for a majority", "took over"} <= dict(events).keys()
    for event, names in events:
        if None not in names and event != "route chosen":  # else its fields come in a dict
            words = dict.fromkeys((*names, "noun"), "x")
            assert event_text._SENTENCES[event].format_map(words), event
