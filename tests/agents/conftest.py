import pytest
from support.agents import AGENT_FACTORIES, CALL_FORMATS


@pytest.fixture(params=AGENT_FACTORIES)
def make_agent(request):
    return AGENT_FACTORIES[request.param]


@pytest.fixture(params=CALL_FORMATS)
def call_format(request):
    return request.param
