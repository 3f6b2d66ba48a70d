"""Every HTTP route. A dialect is a folder with a list of its own."""

from shoal.cluster.api.anthropic import routes as anthropic
from shoal.cluster.api.http import changes, operations
from shoal.cluster.api.openai import routes as openai
from shoal.cluster.api.openai.responses import routes as responses
from shoal.cluster.api.pooling import routes as pooling

# Of two routes with one path, the first serves all but the second dialect's own clients.
ROUTES = (
    *openai.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *pooling.ROUTES,
    *operations.ROUTES,
    *changes.ROUTES,
)
