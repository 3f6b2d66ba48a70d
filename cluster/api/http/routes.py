"""Every HTTP route. A dialect is a folder with a list of its own."""

from shoal.cluster.api.http import operations
from shoal.cluster.api.openai import routes as openai

ROUTES = (*openai.ROUTES, *operations.ROUTES)
