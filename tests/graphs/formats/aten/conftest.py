from tests.api.torch.conftest import _a_fresh_dynamo  # noqa: F401, since importing a fixture applies it.
