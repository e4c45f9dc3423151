import pytest


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    from tests.server.serving import write_agent_model

    return write_agent_model(tmp_path_factory.mktemp("toy", numbered=False))


@pytest.fixture(scope="session")
def llm(agent_model):
    import jspec
    from tests.server.serving import SETTINGS

    return jspec.LLM(agent_model, **SETTINGS)


@pytest.fixture(scope="module")
def served(llm):
    from tests.server.serving import serving

    with serving(llm) as served:
        yield served
