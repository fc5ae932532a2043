"""Build a runtime with the colour encoder and a scripted model."""

from tests.support.fakes import ColourEncoder, ScriptedModel
from treeshot.models.roles import Models
from treeshot.runtime import Runtime
from treeshot.settings import Settings


def create_runtime(database_url, model=None, **values):
    runtime_settings = Settings(database=database_url, **values)
    model = model or ScriptedModel(lambda *_: "?")
    models = Models(runtime_settings, scorer=model, target=model)
    return Runtime(runtime_settings, encoder=ColourEncoder(), models=models)
