import doctest
import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "worker.md"


def test_the_examples_in_the_manual_print_what_it_says():
    text = "\n".join(re.findall(r"```pycon\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    examples = doctest.DocTestParser().get_doctest(text, {}, MANUAL.name, str(MANUAL), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
