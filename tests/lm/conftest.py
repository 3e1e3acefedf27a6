import pytest
from lm_support import small

from kvcache.lm import attach, detach


@pytest.fixture
def attached():
    """Attached models of two layers, detached afterwards."""
    models = []

    def builder(name="lfm2", seed=0, changes=None, **options):
        models.append(small(name, seed, **changes or {}))
        attach(models[-1], **options)
        return models[-1]

    yield builder
    for model in models:
        detach(model)
