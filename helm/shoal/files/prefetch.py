"""Downloads the model, its tokenizer, its draft head and its assistants, as a replica would."""

import sys

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.commits import assistant_settings
from shoal.worker.loading.vetting import download, download_head

settings = EngineSettings.model_validate_json(sys.argv[1])
try:
    print(folder := download(settings).folder)
    if head := download_head(settings, folder):
        print(head)
    for source in settings.assistant_models.values():
        print(download(assistant_settings(settings, source)).folder)
except SetupError as error:
    sys.exit(str(error))
