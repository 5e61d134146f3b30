"""The gloo group through which the ranks end a pass together."""

from ledger.stream.together import Together
from tests.helpers.ranks import run_ranks


def close_with_questions_under_way(rank):
    answers = []
    for _ in range(100):
        together = Together()
        answers.append(together.ask(True, 0)())
        for number in range(20):
            together.ask(True, number)
        together.close()
    return answers


def test_closing_does_not_hang_while_gloo_frees_its_tensors():
    assert run_ranks(1, close_with_questions_under_way) == [[True] * 100]
