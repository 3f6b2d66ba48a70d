"""Downloads the model and its assistants, as a replica would."""

import json
import sys

from shoal.engine.errors import SetupError
from shoal.worker.hub import fetch

config = json.loads(sys.argv[1])
remote_code = bool(config.get("trust_remote_code"))
try:
    print(fetch(config["model"], config.get("revision"), remote_code=remote_code))
    for assistant in (config.get("assistant_models") or {}).values():
        print(fetch(assistant, remote_code=remote_code))
except SetupError as error:
    sys.exit(str(error))
