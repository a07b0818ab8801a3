import threading
from queue import SimpleQueue

import pytest

from aviary.engine.sampling.grammar import GrammarCompiler
from aviary.workers.engine_loop import EngineLoop
from aviary.workers.messages import Cancel, Submit, fold
from tests.support.engines import job, make_engine


@pytest.fixture
def compiling(monkeypatch):
    """Grammars take until this is set."""
    done, compile_now = threading.Event(), GrammarCompiler.compile
    monkeypatch.setattr(
        GrammarCompiler, "compile", lambda *arguments: done.wait(60) and compile_now(*arguments)
    )
    return done


def test_a_grammar_that_is_compiling_stalls_no_other_stream_and_can_be_cancelled(tiny, compiling):
    sent = SimpleQueue()
    loop = EngineLoop(make_engine(tiny), sent.put)
    threading.Thread(target=loop.run, daemon=True).start()

    def tickets_until_one_ends():
        tickets = set()
        while True:
            for (ticket, _), delta in sent.get(timeout=30).deltas:
                tickets.add(ticket)
                if delta.is_last:
                    return tickets

    for ticket in ("cancelled", "constrained"):
        loop.receive(Submit(ticket, fold({0: job([11], grammar="start: /[a-z]{9}/", ignore_eos=False)})))
    loop.receive(Submit("plain", fold({0: job([11])})))
    loop.receive(Cancel("cancelled"))
    assert tickets_until_one_ends() == {"plain"}
    compiling.set()
    assert tickets_until_one_ends() == {"constrained"}
