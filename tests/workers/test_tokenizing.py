"""Which requests a replica prepares on its event loop."""

from dataclasses import replace

import pytest

from aviary.config.schema import ModelConfig
from aviary.engine.limits import resolve_limits
from aviary.engine.request import Constraint, Conversation, Request, Tools
from aviary.workers.tokenizing import Tokenizing
from tests.support.engines import model_file

HELLO = {"role": "user", "content": "Hello"}
TOOLS = Tools(functions=({"name": "ring"},), mode="auto", allowed=("ring",), parallel=True)


def chat(*messages, **fields):
    return Request(prompts=(Conversation(messages=messages, **fields),))


def warmed(folder, *requests):
    config = ModelConfig.model_validate(model_file(folder))
    tokenizing = Tokenizing(config, owns_process=False)
    tokenizing.load(folder)
    for request in requests:
        tokenizing.prepare(request, resolve_limits(config, 2048))
    return tokenizing


@pytest.fixture(scope="module")
def tokenizing(tiny):
    return warmed(tiny, chat(HELLO), Request(prompts=("owl",)))


def test_a_short_chat_is_quick_once_the_template_has_been_probed(tiny, tokenizing):
    assert tokenizing.is_quick(chat(HELLO)) and tokenizing.is_quick(Request(prompts=("wren",)))
    assert not warmed(tiny, Request(prompts=("owl",))).is_quick(chat(HELLO))


@pytest.mark.parametrize(
    "slow",
    [
        Request(prompts=("owl " * 300,)),
        Request(prompts=("owl", "wren")),
        Request(prompts=("owl",), constraint=Constraint("regex", "a+", "guided_regex")),
        chat(HELLO | {"content": "owl " * 300}),
        chat(*[HELLO] * 9),
        chat(HELLO | {"content": f"\ufffc{'0' * 32}\ufffc"}),
        chat(HELLO, {"role": "assistant", "content": "", "tool_calls": [{}]}),
        chat(HELLO, tools=TOOLS),
        chat(HELLO, template_options={"documents": []}),
        replace(chat(HELLO), adapter="wren"),
    ],
)
def test_whatever_may_take_long_goes_to_a_thread(tokenizing, slow):
    assert not tokenizing.is_quick(slow)
