"""Downloads each model with its tokenizer, draft head, assistants and adapters."""

import sys

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.sources import fetch_adapter, split_adapter
from shoal.worker.loading.commits import assistant_settings
from shoal.worker.loading.vetting import download, download_head

faults = []
for listed in map(EngineSettings.model_validate_json, sys.argv[1:]):
    try:
        settings, _ = split_adapter(listed)
        print(folder := download(settings).folder)
        if head := download_head(settings, folder):
            print(head)
        for source in settings.assistant_models.values():
            print(download(assistant_settings(settings, source)).folder)
        for source in settings.adapters.values():
            print(fetch_adapter(source)[0])
    except SetupError as error:
        faults.append(f"{listed.model}: {error}")
sys.exit("\n".join(faults) or None)
